//! The kernel's view of one datagram or train: its address, its buffer and its control messages.

use std::mem::{size_of, zeroed};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use libc::{c_int, in_pktinfo, in6_pktinfo, sock_extended_err, sockaddr_in, sockaddr_in6};

use crate::transport::datagram::device::{Address, Transmit};

/// What a `msghdr` points to. It must not move while one does.
#[repr(C)]
pub struct Envelope {
    /// Long enough for either family.
    name: sockaddr_in6,
    buffer: libc::iovec,
    control: [u64; 20],
}

// SAFETY: the pointer in `buffer` is set afresh before each call and not followed after it.
unsafe impl Send for Envelope {}

/// What came with a datagram or an error.
pub struct Details {
    pub from: Address,
    pub segment: Option<usize>,
    /// The `errno` of an ICMP report.
    pub error: Option<i32>,
}

impl Envelope {
    pub fn new() -> Self {
        // SAFETY: plain data, for which zeros are valid.
        unsafe { zeroed() }
    }

    fn header(&mut self, address: *mut u8, len: usize) -> libc::mmsghdr {
        self.buffer = libc::iovec { iov_base: address.cast(), iov_len: len };
        // SAFETY: plain data, for which zeros are valid.
        let mut header: libc::mmsghdr = unsafe { zeroed() };
        header.msg_hdr.msg_name = (&raw mut self.name).cast();
        header.msg_hdr.msg_namelen = size_of::<sockaddr_in6>() as _;
        header.msg_hdr.msg_iov = &raw mut self.buffer;
        header.msg_hdr.msg_iovlen = 1;
        header.msg_hdr.msg_control = (&raw mut self.control).cast();
        header
    }

    pub fn for_receiving(&mut self, buffer: &mut [u8]) -> libc::mmsghdr {
        let mut header = self.header(buffer.as_mut_ptr(), buffer.len());
        header.msg_hdr.msg_controllen = size_of_val(&self.control) as _;
        header
    }

    pub fn for_sending(&mut self, transmit: &Transmit, ipv6: bool) -> libc::mmsghdr {
        let Address::Ip { remote, local } = transmit.to else {
            unreachable!("UDP reaches only IP addresses")
        };
        self.set_name(remote, ipv6);
        let mut used = 0;
        if transmit.data.len > transmit.segment {
            used = self.push(used, libc::SOL_UDP, libc::UDP_SEGMENT, transmit.segment as u16);
        }
        match local {
            Some(IpAddr::V4(ip)) if !ipv6 => {
                let source = libc::in_addr { s_addr: u32::from_ne_bytes(ip.octets()) };
                let info = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: source, ipi_addr: source };
                used = self.push(used, libc::SOL_IP, libc::IP_PKTINFO, info);
            }
            Some(ip) => {
                let info = in6_pktinfo {
                    ipi6_addr: libc::in6_addr { s6_addr: mapped(ip).octets() },
                    ipi6_ifindex: 0,
                };
                used = self.push(used, libc::SOL_IPV6, libc::IPV6_PKTINFO, info);
            }
            None => {}
        }
        let mut header = self.header(transmit.data.address, transmit.data.len);
        header.msg_hdr.msg_controllen = used as _;
        header
    }

    fn set_name(&mut self, remote: SocketAddr, ipv6: bool) {
        match remote {
            SocketAddr::V4(remote) if !ipv6 => {
                let name = sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: remote.port().to_be(),
                    sin_addr: libc::in_addr { s_addr: u32::from_ne_bytes(remote.ip().octets()) },
                    sin_zero: [0; 8],
                };
                // SAFETY: `sockaddr_in` is smaller than `sockaddr_in6` and no more aligned.
                unsafe { (&raw mut self.name).cast::<sockaddr_in>().write(name) };
            }
            _ => {
                self.name = sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: remote.port().to_be(),
                    sin6_flowinfo: 0,
                    sin6_addr: libc::in6_addr { s6_addr: mapped(remote.ip()).octets() },
                    sin6_scope_id: if let SocketAddr::V6(remote) = remote { remote.scope_id() } else { 0 },
                };
            }
        }
    }

    /// Appends a control message at byte `used`, and returns the new length.
    fn push<T: Copy>(&mut self, used: usize, level: c_int, kind: c_int, value: T) -> usize {
        // SAFETY: `used` is a sum of `CMSG_SPACE`s, so the header is aligned, and the assertion keeps the
        // writes inside `control`.
        unsafe {
            let end = used + libc::CMSG_SPACE(size_of::<T>() as _) as usize;
            assert!(end <= size_of_val(&self.control));
            let header = (&raw mut self.control).byte_add(used).cast::<libc::cmsghdr>();
            header.write(zeroed());
            (*header).cmsg_len = libc::CMSG_LEN(size_of::<T>() as _) as _;
            ((*header).cmsg_level, (*header).cmsg_type) = (level, kind);
            libc::CMSG_DATA(header).cast::<T>().write_unaligned(value);
            end
        }
    }

    /// # Safety
    /// `header` came from `for_receiving` on this envelope, and the kernel has filled it in.
    pub unsafe fn details(&self, header: &libc::msghdr) -> Details {
        let (mut local, mut segment, mut error) = (None, None, None);
        // SAFETY: the kernel wrote well-formed control messages, each holding the type that its kind names.
        unsafe {
            let mut next = libc::CMSG_FIRSTHDR(header);
            while let Some(message) = next.as_ref() {
                let data = libc::CMSG_DATA(next);
                match (message.cmsg_level, message.cmsg_type) {
                    (libc::SOL_UDP, libc::UDP_GRO) => {
                        segment = Some(data.cast::<c_int>().read_unaligned() as usize)
                    }
                    (libc::SOL_IP, libc::IP_PKTINFO) => {
                        let info = data.cast::<in_pktinfo>().read_unaligned();
                        local = Some(IpAddr::from(info.ipi_spec_dst.s_addr.to_ne_bytes()));
                    }
                    (libc::SOL_IPV6, libc::IPV6_PKTINFO) => {
                        let info = data.cast::<in6_pktinfo>().read_unaligned();
                        local = Some(Ipv6Addr::from(info.ipi6_addr.s6_addr).to_canonical());
                    }
                    (libc::SOL_IP, libc::IP_RECVERR) | (libc::SOL_IPV6, libc::IPV6_RECVERR) => {
                        let report = data.cast::<sock_extended_err>().read_unaligned();
                        error =
                            (report.ee_origin != libc::SO_EE_ORIGIN_LOCAL).then_some(report.ee_errno as i32);
                    }
                    _ => {}
                }
                next = libc::CMSG_NXTHDR(header, next);
            }
        }
        Details { from: Address::Ip { remote: self.remote(), local }, segment, error }
    }

    fn remote(&self) -> SocketAddr {
        let port = u16::from_be(self.name.sin6_port);
        if c_int::from(self.name.sin6_family) == libc::AF_INET {
            // In a `sockaddr_in` the address lies where `sockaddr_in6` has its flow label.
            return (Ipv4Addr::from(self.name.sin6_flowinfo.to_ne_bytes()), port).into();
        }
        match Ipv6Addr::from(self.name.sin6_addr.s6_addr).to_canonical() {
            IpAddr::V4(ip) => (ip, port).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, self.name.sin6_scope_id).into(),
        }
    }
}

fn mapped(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

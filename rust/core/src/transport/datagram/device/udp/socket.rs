//! Opening the socket and setting its options.

use std::io;
use std::net::SocketAddr;

use libc::c_int;
use socket2::{Domain, SockRef, Socket, Type};

use crate::sys::checked;
use crate::sys::fd::Fd;

pub struct Bound {
    pub fd: Fd,
    pub address: SocketAddr,
    /// As the kernel counts them, which includes its own overhead.
    pub receive_buffer: usize,
    pub send_buffer: usize,
    pub gso: bool,
    pub gro: bool,
}

impl Bound {
    /// What the kernel charges the socket for datagrams that have not left. 0 if it will not say.
    pub fn unsent_bytes(&self) -> usize {
        let mut bytes: c_int = 0;
        // SAFETY: the kernel writes one `c_int`. On a socket, `TIOCOUTQ` is `SIOCOUTQ`.
        unsafe { libc::ioctl(self.fd.raw(), libc::TIOCOUTQ, &raw mut bytes) };
        bytes.max(0) as usize
    }
}

fn set(fd: &Fd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    // SAFETY: the kernel reads one `c_int`.
    checked(unsafe {
        libc::setsockopt(fd.raw(), level, name, (&raw const value).cast(), size_of::<c_int>() as _)
    })
    .map(drop)
}

/// Asks the routing table. Nothing is sent.
pub fn link_mtu(remote: SocketAddr) -> io::Result<usize> {
    let fd = Fd::new(Socket::new(Domain::for_address(remote), Type::DGRAM, None)?);
    SockRef::from(&fd).connect(&remote.into())?;
    let (level, name) =
        if remote.is_ipv6() { (libc::SOL_IPV6, libc::IPV6_MTU) } else { (libc::SOL_IP, libc::IP_MTU) };
    let (mut mtu, mut len): (c_int, _) = (0, size_of::<c_int>() as _);
    // SAFETY: the kernel writes at most `len` bytes to `mtu`.
    checked(unsafe { libc::getsockopt(fd.raw(), level, name, (&raw mut mtu).cast(), &mut len) })?;
    Ok(mtu as usize)
}

pub fn bind(address: SocketAddr, buffer: usize) -> io::Result<Bound> {
    let fd = Fd::new(Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?);
    let socket = SockRef::from(&fd);
    let wildcard = c_int::from(address.ip().is_unspecified());
    // Sandboxes such as gVisor refuse some options, and the socket works without any of them.
    let prefer = |level, name, value| set(&fd, level, name, value).is_ok();
    // Never fragment, and if possible ignore the kernel's idea of the path's MTU: our own probes find it.
    let forbid_fragments =
        |level, name, modes: [c_int; 2]| modes.iter().any(|&mode| prefer(level, name, mode));
    // An IPv6 socket needs the IPv4 options as well, for its IPv4 peers.
    forbid_fragments(libc::SOL_IP, libc::IP_MTU_DISCOVER, [libc::IP_PMTUDISC_PROBE, libc::IP_PMTUDISC_DO]);
    prefer(libc::SOL_IP, libc::IP_RECVERR, 1);
    if address.is_ipv6() {
        prefer(libc::SOL_IPV6, libc::IPV6_V6ONLY, 0);
        let modes = [libc::IPV6_PMTUDISC_PROBE, libc::IPV6_PMTUDISC_DO];
        forbid_fragments(libc::SOL_IPV6, libc::IPV6_MTU_DISCOVER, modes);
        prefer(libc::SOL_IPV6, libc::IPV6_DONTFRAG, 1);
        prefer(libc::SOL_IPV6, libc::IPV6_RECVERR, 1);
        prefer(libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, wildcard);
    } else {
        prefer(libc::SOL_IP, libc::IP_PKTINFO, wildcard);
    }
    let buffer = buffer.min(c_int::MAX as usize / 2) as c_int;
    prefer(libc::SOL_SOCKET, libc::SO_RCVBUF, buffer);
    prefer(libc::SOL_SOCKET, libc::SO_SNDBUF, buffer);
    let gso = prefer(libc::SOL_UDP, libc::UDP_SEGMENT, 0);
    let gro = prefer(libc::SOL_UDP, libc::UDP_GRO, 1);
    socket.bind(&address.into())?;
    let address = socket.local_addr()?.as_socket().unwrap_or(address);
    let receive_buffer = socket.recv_buffer_size()?;
    let send_buffer = socket.send_buffer_size()?;
    Ok(Bound { fd, address, receive_buffer, send_buffer, gso, gro })
}

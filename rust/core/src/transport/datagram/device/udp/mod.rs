//! One UDP socket as a device, with batching, `UDP_SEGMENT` and `UDP_GRO`.
#![allow(unsafe_code)]

mod message;
mod socket;

use std::collections::{HashSet, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;

use self::message::Envelope;
pub use self::socket::link_mtu;
use super::{Address, Device, DeviceLimits, Fault, Received, Transmit};
use crate::sys::checked;
use crate::transport::datagram::fragment::{Fragment, GRH, Span};
use crate::transport::datagram::send_ring::{Completion, Request};

const MAX_PAYLOAD: usize = 65507;
const BATCH: usize = 32;
/// A train this long leaves at once, while it is still in the cache.
const LONG_TRAIN: usize = 16 << 10;
/// A batch of arrivals stops growing at about this size, for the same reason.
const BATCH_BYTES: usize = 256 << 10;
/// All that Linux makes of ICMP and ICMPv6 errors.
const ICMP_ERRORS: [i32; 10] = [
    libc::EACCES,
    libc::ECONNREFUSED,
    libc::EHOSTDOWN,
    libc::EHOSTUNREACH,
    libc::EMSGSIZE,
    libc::ENETUNREACH,
    libc::ENONET,
    libc::ENOPROTOOPT,
    libc::EOPNOTSUPP,
    libc::EPROTO,
];
/// With more hosts than this that take no trains, the device forgets them and finds out again.
const MAX_WITHOUT_GSO: usize = 4096;

#[derive(Clone, Copy)]
struct Queued {
    transmit: Option<Transmit>,
    /// On the last piece of a request.
    completes: Option<Request>,
}

pub struct Udp {
    socket: socket::Bound,
    queue: VecDeque<Queued>,
    /// The failure of an earlier piece of the request at the front.
    error: Option<i32>,
    /// A train to this host was refused. If its pieces go, it was segmentation that the kernel objected to.
    gso_refused: Option<IpAddr>,
    /// The hosts whose route takes no trains, such as one through IPsec.
    without_gso: HashSet<IpAddr>,
    completions: VecDeque<Completion>,
    posted: Vec<Fragment>,
    envelopes: Box<[Envelope]>,
    receive_batch: usize,
    may_have_errors: bool,
}

impl Udp {
    pub fn bind(address: SocketAddr, socket_buffer: usize) -> io::Result<Self> {
        Ok(Self {
            socket: socket::bind(address, socket_buffer)?,
            queue: VecDeque::new(),
            error: None,
            gso_refused: None,
            without_gso: HashSet::new(),
            completions: VecDeque::new(),
            posted: Vec::new(),
            envelopes: (0..BATCH).map(|_| Envelope::new()).collect(),
            receive_batch: 1,
            may_have_errors: false,
        })
    }

    fn has_gso(&self, to: &Address) -> bool {
        self.socket.gso && !to.host().is_some_and(|host| self.without_gso.contains(&host))
    }

    fn pieces(whole: Transmit, completes: Option<Request>) -> impl DoubleEndedIterator<Item = Queued> {
        (0..whole.data.len).step_by(whole.segment).map(move |start| {
            let len = whole.segment.min(whole.data.len - start);
            let data = Span { address: whole.data.address.wrapping_add(start), len, ..whole.data };
            let last = start + len == whole.data.len;
            Queued { transmit: Some(Transmit { data, ..whole }), completes: completes.filter(|_| last) }
        })
    }

    fn finish_front(&mut self, error: Option<i32>) {
        self.error = self.error.or(error);
        if let Some(Queued { completes: Some(request), .. }) = self.queue.pop_front() {
            let error = self.error.take();
            if request.signalled || error.is_some() {
                self.completions.push_back(Completion { slot: request.slot, error });
            }
        }
    }

    /// Sends from the front of the queue, and returns how many went.
    fn send_batch(&mut self) -> io::Result<usize> {
        let mut headers = [const { MaybeUninit::<libc::mmsghdr>::uninit() }; BATCH];
        let mut count = 0;
        let transmits = self.queue.iter().map_while(|queued| queued.transmit.as_ref());
        for (transmit, envelope) in transmits.zip(&mut self.envelopes) {
            headers[count].write(envelope.for_sending(transmit, self.socket.address.is_ipv6()));
            count += 1;
        }
        if count == 0 {
            return Ok(1); // The empty request of a flush.
        }
        // SAFETY: `count` headers are set. They point at envelopes, which stay put, and at spans, which
        // are valid until their completion.
        let sent = checked(unsafe {
            let (fd, first) = (self.socket.fd.raw(), &headers[0].assume_init_ref().msg_hdr);
            if count == 1 && first.msg_controllen == 0 {
                let buffer = *first.msg_iov;
                let len = libc::sendto(
                    fd,
                    buffer.iov_base,
                    buffer.iov_len,
                    0,
                    first.msg_name.cast(),
                    first.msg_namelen,
                );
                if len < 0 { -1 } else { 1 }
            } else {
                libc::sendmmsg(fd, headers.as_mut_ptr().cast(), count as _, 0)
            }
        });
        self.may_have_errors |= sent.as_ref().map_or(true, |&sent| (sent as usize) < count);
        sent.map(|sent| sent as usize)
    }

    fn refused(&mut self, errno: i32) {
        let unsupported = matches!(errno, libc::EIO | libc::EINVAL | libc::ENOPROTOOPT | libc::EOPNOTSUPP);
        match self.queue.front().copied() {
            Some(Queued { transmit: Some(train), completes })
                if unsupported && train.data.len > train.segment =>
            {
                self.queue.pop_front();
                Self::pieces(train, completes).rev().for_each(|piece| self.queue.push_front(piece));
                self.gso_refused = train.to.host();
            }
            _ => {
                self.gso_refused = None;
                self.finish_front(Some(errno));
            }
        }
    }

    fn read_errors(&mut self, faults: &mut Vec<Fault>) {
        let mut quoted = [0; 128];
        for _ in 0..BATCH {
            let mut header = self.envelopes[0].for_receiving(&mut quoted).msg_hdr;
            // SAFETY: the header points at the envelope and at `quoted`, which both outlive the call.
            let Ok(len) =
                checked(unsafe { libc::recvmsg(self.socket.fd.raw(), &mut header, libc::MSG_ERRQUEUE) })
            else {
                self.may_have_errors = false;
                return;
            };
            // SAFETY: the call above filled the header in.
            let details = unsafe { self.envelopes[0].details(&header) };
            if let Some(errno) = details.error {
                let quoted = quoted[..len as usize].to_vec();
                faults.push(Fault::Undelivered { to: details.from, errno, quoted, owner: 0 });
            }
        }
    }
}

impl Device for Udp {
    fn name(&self) -> &'static str {
        "udp"
    }

    fn limits(&self) -> DeviceLimits {
        DeviceLimits {
            max_requests: 1 << 16,
            max_inline: 0,
            max_datagram: MAX_PAYLOAD,
            max_train: MAX_PAYLOAD,
            max_segments: 64,
            send_trains: 4,
            receive_buffers: BATCH,
            max_receive: 1 << 16,
            receive_capacity: self.socket.receive_buffer / 2,
            needs_checksum: true,
        }
    }

    fn local_address(&self) -> Address {
        Address::Ip { remote: self.socket.address, local: None }
    }

    fn reaches(&self, address: &Address) -> bool {
        let own = self.socket.address;
        let both = own.is_ipv6() && own.ip().is_unspecified();
        matches!(address, Address::Ip { remote, .. } if both || remote.is_ipv6() == own.is_ipv6())
    }

    fn post_send(&mut self, request: Request, transmit: Option<Transmit>) -> io::Result<()> {
        match transmit {
            Some(train) if train.data.len > train.segment && !self.has_gso(&train.to) => {
                self.queue.extend(Self::pieces(train, Some(request)))
            }
            _ => self.queue.push_back(Queued { transmit, completes: Some(request) }),
        }
        if transmit.is_some_and(|train| train.data.len >= LONG_TRAIN) {
            self.doorbell();
        }
        Ok(())
    }

    fn post_recv(&mut self, fragment: Fragment) {
        self.posted.push(fragment);
    }

    fn doorbell(&mut self) {
        let mut tries = 0;
        while !self.queue.is_empty() {
            match self.send_batch().map_err(|error| error.raw_os_error().unwrap_or(libc::EIO)) {
                Ok(sent) => {
                    if let Some(host) = self.gso_refused.take() {
                        if self.without_gso.len() >= MAX_WITHOUT_GSO {
                            self.without_gso.clear();
                        }
                        self.without_gso.insert(host);
                    }
                    (0..sent).for_each(|_| self.finish_front(None));
                }
                Err(libc::EAGAIN) => return,
                // The kernel fails a send with the ICMP error of an earlier one, to whatever address.
                Err(errno) if tries < 3 && ICMP_ERRORS.contains(&errno) => {
                    tries += 1;
                    continue;
                }
                Err(errno) => self.refused(errno),
            }
            tries = 0;
        }
    }

    fn backlogged(&self) -> bool {
        !self.queue.is_empty() || self.completions.iter().any(|completion| completion.error.is_some())
    }

    fn unsent_bytes(&self) -> usize {
        self.socket.unsent_bytes()
    }

    fn send_capacity(&self) -> usize {
        self.socket.send_buffer
    }

    fn renew_route(&mut self, to: &Address) {
        to.host().map(|host| self.without_gso.remove(&host));
    }

    fn poll_send(&mut self) -> Option<Completion> {
        self.completions.pop_front()
    }

    fn poll_recv(&mut self, arrivals: &mut Vec<Received>, faults: &mut Vec<Fault>) {
        let mut headers = [const { MaybeUninit::<libc::mmsghdr>::uninit() }; BATCH];
        let asked = self.receive_batch.min(self.posted.len());
        for (index, fragment) in self.posted.iter_mut().rev().take(asked).enumerate() {
            headers[index].write(self.envelopes[index].for_receiving(&mut fragment.bytes_mut()[GRH..]));
        }
        let (fd, no_timeout) = (self.socket.fd.raw(), std::ptr::null_mut());
        // SAFETY: `asked` headers are set. They point at envelopes and fragments that this device owns.
        let result = checked(unsafe {
            if asked == 1 {
                let header = headers[0].assume_init_mut();
                let len = libc::recvmsg(fd, &mut header.msg_hdr, 0);
                header.msg_len = len as _;
                if len < 0 { -1 } else { 1 }
            } else {
                libc::recvmmsg(fd, headers.as_mut_ptr().cast(), asked as _, 0, no_timeout)
            }
        });
        let mut bytes = 0;
        match result {
            Ok(count) => {
                for (header, envelope) in headers.iter().zip(&self.envelopes).take(count as usize) {
                    // SAFETY: the kernel filled in the first `count` headers, each with its own envelope.
                    let (len, details) = unsafe {
                        let header = header.assume_init_ref();
                        (header.msg_len as usize, envelope.details(&header.msg_hdr))
                    };
                    let fragment = self.posted.pop().expect("each header had a fragment");
                    arrivals.push(Received {
                        fragment,
                        len,
                        segment: details.segment.unwrap_or(len),
                        from: details.from,
                    });
                    bytes += len;
                }
                // A lone datagram costs one look at the socket; a stream soon earns whole batches.
                self.receive_batch =
                    (4 * count as usize).min(count as usize * BATCH_BYTES / bytes.max(1)).clamp(1, BATCH);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.receive_batch = 1;
                if self.may_have_errors {
                    self.read_errors(faults);
                }
            }
            Err(_) => self.may_have_errors = true,
        }
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.socket.fd.raw())
    }

    fn arm(&mut self) {
        // An unread error keeps the descriptor readable, and not every error shows in a failed call.
        self.may_have_errors = true;
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        vec![
            ("socket_buffer", self.socket.receive_buffer as u64 / 2),
            ("udp_segment", self.socket.gso.into()),
            ("hosts_without_gso", self.without_gso.len() as u64),
            ("udp_gro", self.socket.gro.into()),
        ]
    }
}

//! Passing descriptors between endpoints, over an abstract Unix socket that leaves nothing behind.

use std::io::{self, IoSlice};
use std::os::fd::RawFd;

use socket2::{Domain, MsgHdr, SockAddr, SockRef, Socket, Type};

use crate::sys::checked;
use crate::sys::fd::Fd;

const MAX_FILES: usize = 2;
/// Senders that have connected but not yet spoken. Any local user can, so the oldest are dropped.
const MAX_SILENT: usize = 32;
const BACKLOG: i32 = 4096;

/// One `SCM_RIGHTS` control message.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    files: [RawFd; MAX_FILES],
}

pub struct Mailbox {
    listener: Fd,
    silent: Vec<Fd>,
}

fn name(endpoint: u64) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0burstwire-{endpoint:016x}"))
}

fn socket() -> io::Result<Fd> {
    Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None).map(Fd::new)
}

/// Leaves files in an endpoint's mailbox, under a token that it expects.
pub fn post(endpoint: u64, token: u64, files: &[&Fd]) -> io::Result<()> {
    let fd = socket()?;
    let socket = SockRef::from(&fd);
    socket.connect(&name(endpoint)?)?;
    // SAFETY: plain data, for which zeros are valid.
    let mut rights: Rights = unsafe { std::mem::zeroed() };
    (rights.header.cmsg_level, rights.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    rights.header.cmsg_len = (size_of::<libc::cmsghdr>() + files.len() * size_of::<RawFd>()) as _;
    files.iter().enumerate().for_each(|(index, file)| rights.files[index] = file.raw());
    // SAFETY: `Rights` has no padding, and outlives the slice.
    let control = unsafe { std::slice::from_raw_parts((&raw const rights).cast(), size_of::<Rights>()) };
    let token = token.to_le_bytes();
    socket
        .sendmsg(
            &MsgHdr::new().with_buffers(&[IoSlice::new(&token)]).with_control(control),
            libc::MSG_NOSIGNAL,
        )
        .map(drop)
}

fn receive(sender: &Fd) -> io::Result<(u64, Vec<Fd>)> {
    let mut token = [0; 8];
    let mut buffer = libc::iovec { iov_base: token.as_mut_ptr().cast(), iov_len: token.len() };
    // SAFETY: zeros are valid for both structs. The header points at locals that outlive the call, and the
    // kernel has just opened for us the descriptors that it lists, no more than there was room for.
    let files = unsafe {
        let (mut header, mut rights): (libc::msghdr, Rights) = std::mem::zeroed();
        (header.msg_iov, header.msg_iovlen) = (&raw mut buffer, 1);
        (header.msg_control, header.msg_controllen) = ((&raw mut rights).cast(), size_of::<Rights>() as _);
        checked(libc::recvmsg(sender.raw(), &mut header, libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC))?;
        let listed = rights.header.cmsg_len.saturating_sub(size_of::<libc::cmsghdr>()) / size_of::<RawFd>();
        let count = if rights.header.cmsg_type == libc::SCM_RIGHTS { listed } else { 0 };
        rights.files.iter().take(count).filter_map(|&fd| Fd::opened(fd).ok()).collect()
    };
    Ok((u64::from_le_bytes(token), files))
}

impl Mailbox {
    pub fn open(endpoint: u64) -> io::Result<Self> {
        let listener = socket()?;
        SockRef::from(&listener).bind(&name(endpoint)?)?;
        SockRef::from(&listener).listen(BACKLOG)?;
        Ok(Self { listener, silent: Vec::new() })
    }

    /// Hands every parcel that has come to `found`, one at a time, so that few descriptors are ever open.
    pub fn collect(&mut self, mut found: impl FnMut(u64, Vec<Fd>)) {
        let earlier = std::mem::take(&mut self.silent);
        let accept = || SockRef::from(&self.listener).accept().ok().map(|(socket, _)| Fd::new(socket));
        for sender in earlier.into_iter().chain(std::iter::from_fn(accept).take(BACKLOG as usize + 1)) {
            match receive(&sender) {
                Ok((token, files)) => found(token, files),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    if self.silent.len() == MAX_SILENT {
                        self.silent.remove(0);
                    }
                    self.silent.push(sender);
                }
                Err(_) => {}
            }
        }
    }
}

//! Passing descriptors between endpoints, over an abstract Unix socket that leaves nothing behind.

use std::io::{self, IoSlice};
use std::os::fd::RawFd;

use socket2::{Domain, MsgHdr, SockAddr, SockRef, Socket, Type};

use crate::sys::checked;
use crate::sys::fd::Fd;

/// An even number, so that `Rights` has no padding.
pub const MAX_FILES: usize = 4;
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
    /// The sender of a parcel that could not be taken yet.
    kept: Option<Fd>,
}

fn name(endpoint: u64) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0burstwire-{endpoint:016x}"))
}

fn socket() -> io::Result<Fd> {
    Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None).map(Fd::new)
}

/// Whether the other end of a socket is a process of this one's user.
pub fn is_same_user(socket: &Fd) -> bool {
    /// What the kernel shows for every user that a user namespace does not map.
    const OVERFLOW: libc::uid_t = 65534;
    let (mut peer, mut len) = (libc::ucred { pid: 0, uid: OVERFLOW, gid: 0 }, size_of::<libc::ucred>() as _);
    // SAFETY: the kernel writes at most `len` bytes of plain data, and `geteuid` takes no argument.
    unsafe {
        libc::getsockopt(socket.raw(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len);
        peer.uid != OVERFLOW && peer.uid == libc::geteuid()
    }
}

/// Leaves files in an endpoint's mailbox, under a token that it expects. Returns whether its user is ours.
pub fn post(endpoint: u64, token: u64, files: &[&Fd]) -> io::Result<bool> {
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
        .map(|_| is_same_user(&fd))
}

/// Leaves the parcel in its socket. The files are `None` if this process has no descriptors for all of them.
fn peek(sender: &Fd) -> io::Result<(u64, Option<Vec<Fd>>)> {
    let mut token = [0; 8];
    let mut buffer = libc::iovec { iov_base: token.as_mut_ptr().cast(), iov_len: token.len() };
    // SAFETY: zeros are valid for both structs. The header points at locals that outlive the call, and the
    // kernel has just opened for us the descriptors that it lists, no more than there was room for.
    let files = unsafe {
        let (mut header, mut rights): (libc::msghdr, Rights) = std::mem::zeroed();
        (header.msg_iov, header.msg_iovlen) = (&raw mut buffer, 1);
        (header.msg_control, header.msg_controllen) = ((&raw mut rights).cast(), size_of::<Rights>() as _);
        let flags = libc::MSG_PEEK | libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
        checked(libc::recvmsg(sender.raw(), &mut header, flags))?;
        let listed = rights.header.cmsg_len.saturating_sub(size_of::<libc::cmsghdr>()) / size_of::<RawFd>();
        let count = if rights.header.cmsg_type == libc::SCM_RIGHTS { listed } else { 0 };
        let files = rights.files.iter().take(count).filter_map(|&fd| Fd::opened(fd).ok()).collect();
        Some(files).filter(|_| header.msg_flags & libc::MSG_CTRUNC == 0 || count == MAX_FILES)
    };
    Ok((u64::from_le_bytes(token), files))
}

impl Mailbox {
    pub fn open(endpoint: u64) -> io::Result<Self> {
        let listener = socket()?;
        SockRef::from(&listener).bind(&name(endpoint)?)?;
        SockRef::from(&listener).listen(BACKLOG)?;
        Ok(Self { listener, silent: Vec::new(), kept: None })
    }

    /// Hands every parcel that has come to `take`, with its socket, one at a time, so that few descriptors are ever open.
    /// A parcel for which that returns `false` is kept, and the next call starts with it.
    pub fn collect(&mut self, mut take: impl FnMut(u64, Option<&[Fd]>, &Fd) -> bool) {
        let mut earlier = std::mem::take(&mut self.silent).into_iter();
        let accept = || SockRef::from(&self.listener).accept().ok().map(|(socket, _)| Fd::new(socket));
        let newer = std::iter::from_fn(accept).take(BACKLOG as usize + 1);
        for sender in self.kept.take().into_iter().chain(&mut earlier).chain(newer) {
            match peek(&sender) {
                Ok((token, files)) if !take(token, files.as_deref(), &sender) => {
                    self.kept = Some(sender);
                    break;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    if self.silent.len() == MAX_SILENT {
                        self.silent.remove(0);
                    }
                    self.silent.push(sender);
                }
                _ => {}
            }
        }
        self.silent.extend(earlier);
    }
}

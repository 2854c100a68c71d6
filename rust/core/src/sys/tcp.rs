//! TCP sockets. No call waits, and none sets a buffer's size, which would turn the kernel's autotuning off.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, MaybeUninitSlice, SockRef, Socket, Type};

use super::checked;
use super::fd::Fd;
use super::time::MICROSECOND;

pub struct TcpSocket(Fd);

/// What the kernel knows of a socket.
pub struct Health {
    pub is_established: bool,
    /// In nanoseconds.
    pub round_trip: u64,
    /// The segments that have been sent again, in all.
    pub resends: u32,
}

impl TcpSocket {
    fn new(family: SocketAddr) -> io::Result<Self> {
        let this = Self(Fd::new(Socket::new(Domain::for_address(family), Type::STREAM.nonblocking(), None)?));
        // Sandboxes refuse some options, and the socket works without any. Accepted sockets inherit them.
        this.socket().set_reuse_address(true).ok();
        this.socket().set_tcp_nodelay(true).ok();
        if family.is_ipv6() {
            this.socket().set_only_v6(false).ok();
        }
        Ok(this)
    }

    fn socket(&self) -> SockRef<'_> {
        SockRef::from(&self.0)
    }

    /// The socket works without any of the options, so a refusal is ignored.
    fn set_option(&self, level: i32, name: i32, value: libc::c_int) {
        // SAFETY: the kernel reads one `c_int`.
        unsafe { libc::setsockopt(self.0.raw(), level, name, (&raw const value).cast(), 4) };
    }

    pub fn fd(&self) -> &Fd {
        &self.0
    }

    /// Takes the port, and does not listen yet.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let this = Self::new(address)?;
        this.socket().bind(&address.into()).map(|()| this)
    }

    pub fn listen(&self) -> io::Result<()> {
        self.socket().listen(i32::MAX)
    }

    pub fn accept(&self) -> io::Result<(Self, SocketAddr)> {
        let (socket, peer) = self.socket().accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
        let peer = match peer.as_socket().ok_or(io::ErrorKind::Unsupported)? {
            peer if peer.ip().to_canonical().is_ipv4() => (peer.ip().to_canonical(), peer.port()).into(),
            peer => peer,
        };
        Ok((Self(Fd::new(socket)), peer))
    }

    /// Starts to connect, from the IP address of `own` unless that is a wildcard.
    pub fn connect(mut own: SocketAddr, remote: SocketAddr) -> io::Result<Self> {
        let this = Self::new(remote)?;
        if !IpAddr::is_unspecified(&own.ip()) {
            // The port is then chosen at `connect`, which lets connections to different peers share one.
            this.set_option(libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
            own.set_port(0);
            this.socket().bind(&own.into())?;
        }
        match this.socket().connect(&remote.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(this),
        }
    }

    pub fn is_connected(&self) -> bool {
        self.socket().peer_addr().is_ok()
    }

    #[inline]
    pub fn send(&self, pieces: &[IoSlice]) -> io::Result<usize> {
        match pieces {
            [piece] => self.socket().send_with_flags(piece, libc::MSG_NOSIGNAL),
            _ => self.socket().send_vectored_with_flags(pieces, libc::MSG_NOSIGNAL),
        }
    }

    /// Fills `first` and then `second`, as far as bytes have arrived.
    #[inline]
    pub fn receive(&self, first: &mut [MaybeUninit<u8>], second: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the kernel writes only initialised bytes.
        let second = unsafe { super::copy::as_target(second) };
        if first.is_empty() {
            return self.socket().recv(second);
        }
        self.socket().recv_vectored(&mut [first, second].map(MaybeUninitSlice::new)).map(|(len, _)| len)
    }

    /// `None` if the kernel will not say.
    pub fn health(&self) -> Option<Health> {
        const ESTABLISHED: u8 = 1;
        // SAFETY: `tcp_info` is plain data, and the kernel writes at most `len` bytes to it.
        let info = unsafe {
            let (mut info, mut len): (libc::tcp_info, _) =
                (std::mem::zeroed(), size_of::<libc::tcp_info>() as _);
            let place = (&raw mut info).cast();
            checked(libc::getsockopt(self.0.raw(), libc::SOL_TCP, libc::TCP_INFO, place, &mut len)).ok()?;
            info
        };
        Some(Health {
            is_established: info.tcpi_state == ESTABLISHED,
            round_trip: u64::from(info.tcpi_rtt) * MICROSECOND,
            resends: info.tcpi_total_retrans,
        })
    }

    /// Makes `send` take no more while this many bytes have yet to leave.
    pub fn limit_unsent(&self, bytes: i32) {
        self.set_option(libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT, bytes);
    }

    /// Makes closing discard what has not left, and tell the peer at once.
    pub fn reset_on_close(&self) {
        self.socket().set_linger(Some(Duration::ZERO)).ok();
    }

    /// The bytes that have arrived and are not read yet.
    pub fn available(&self) -> usize {
        let mut count: libc::c_int = 0;
        // SAFETY: the kernel writes one `c_int`.
        checked(unsafe { libc::ioctl(self.0.raw(), libc::FIONREAD, &mut count) })
            .map_or(0, |_| count as usize)
    }
}

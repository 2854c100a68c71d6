//! All the TCP sockets of an endpoint: opening and accepting them, and finding those that have something to do.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;

use super::lane::Lane;
use super::schedule::Schedule;
use super::socket::Socket;
use crate::Error;
use crate::counters::counters;
use crate::sys::fair::FairMutex;
use crate::sys::fd::{Epoll, Timer};
use crate::sys::lock;
use crate::sys::tcp::TcpSocket;
use crate::transport::datagram::device::Address;
use crate::transport::datagram::hub::Hub;
use crate::wake::signal::Observer;

/// The most accepted sockets that carry no connection yet. Further clients wait in the kernel's backlog.
const MAX_UNATTACHED: usize = 256;
/// The most lanes, each of which takes a descriptor and megabytes of the kernel's buffers.
const MAX_LANES: usize = 64;
const LISTENER: u64 = 0;

counters! {
    TcpStats {
        tcp_sockets,
        tcp_lanes,
        /// Accepted sockets that said nothing, or something that is not burstwire.
        tcp_strangers,
        /// Sockets of encrypted connections that were closed for bytes that their peer had not sealed.
        tcp_forged,
        /// Lanes in clear that were closed for an offer whose checksum was wrong.
        tcp_bad_checksum,
        /// Times that frames stayed in the kernel for lack of memory.
        tcp_no_memory,
    }
}

#[derive(Default)]
struct Table {
    by_token: FxHashMap<u64, Arc<Socket>>,
    /// By the parts of their routes. A dialled one's number is its connection's id, and an accepted one's its token.
    by_route: BTreeMap<(u64, SocketAddr), Arc<Socket>>,
    /// By the connections that they carry. One that has ended stays, so that what has arrived can still be read.
    by_id: FxHashMap<u64, Arc<Socket>>,
    /// Those that carry no connection yet, oldest first, and how many of them were accepted.
    unattached: BTreeMap<u64, Arc<Socket>>,
    accepted: usize,
    /// By the tokens of their sockets.
    lanes: FxHashMap<u64, Arc<Lane>>,
    last_token: u64,
    listener: Option<Arc<TcpSocket>>,
    /// `None` once stopped.
    epoll: Option<Arc<Epoll>>,
    /// Clients may be waiting in the kernel's backlog, for a place or for a descriptor.
    is_crowded: bool,
    stats: TcpStats,
}

impl Table {
    fn watch(&self, socket: &TcpSocket, token: u64) -> io::Result<()> {
        self.epoll.as_ref().ok_or(io::ErrorKind::NotConnected)?.add_socket(socket.fd().raw(), token)
    }

    fn settle(&mut self, socket: &Socket) {
        self.accepted -= usize::from(self.unattached.remove(&socket.token).is_some() && socket.is_accepted);
    }
}

pub struct Sockets {
    this: Weak<Self>,
    pub(super) hub: Arc<Hub>,
    own: SocketAddr,
    pub(super) peer_timeout: u64,
    table: Mutex<Table>,
    pub(super) schedule: FairMutex<Schedule>,
    /// Counts the times that callers have waited.
    pub(super) waits: AtomicU64,
    manager_rounds: AtomicU64,
}

impl Sockets {
    /// Its clients connect from the IP address of `own`.
    pub fn new(hub: Arc<Hub>, own: SocketAddr, peer_timeout: u64) -> io::Result<Arc<Self>> {
        let table = Mutex::new(Table { epoll: Some(Epoll::new()?.into()), ..Table::default() });
        let schedule = FairMutex::new(Schedule::new(Timer::new()?, peer_timeout));
        let (waits, manager_rounds) = Default::default();
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            hub,
            own,
            peer_timeout,
            table,
            schedule,
            waits,
            manager_rounds,
        }))
    }

    pub fn listen(&self, listener: TcpSocket) -> io::Result<()> {
        let mut table = lock(&self.table);
        listener.listen()?;
        table.watch(&listener, LISTENER)?;
        table.listener = Some(listener.into());
        Ok(())
    }

    /// Sends a client's message, on a new socket unless that of this `number` to `remote` is open.
    pub fn dial(&self, remote: SocketAddr, number: u64, message: &[u8]) -> io::Result<()> {
        let socket = match self.get(&Address::Tcp { remote, socket: number }) {
            Some(socket) => socket,
            // It has its first message before any thread can see it fail, so that the report can quote that.
            None => self.add(TcpSocket::connect(self.own, remote)?, remote, Some(number), |socket| {
                socket.send_control(message, true)
            })?,
        };
        socket.send_control(message, true);
        Ok(())
    }

    /// Starts to open a socket for a lane, unless one is on its way or there are enough.
    pub fn dial_lane(&self, lane: &Lane, remote: SocketAddr) -> io::Result<()> {
        let table = lock(&self.table);
        let is_needed = !table.by_route.contains_key(&(lane.id, remote))
            && table.lanes.len() + table.unattached.len() - table.accepted < MAX_LANES;
        drop(table);
        let Some(hello) = is_needed.then(|| lane.dial()).flatten() else { return Ok(()) };
        let greet = |socket: &Socket| socket.outbound.lock().0.append(&hello);
        self.add(TcpSocket::connect(self.own, remote)?, remote, Some(lane.id), greet).map(drop)
    }

    /// Returns the token of the lane's socket, unless there is no place for it.
    pub(super) fn add_lane(&self, lane: &Arc<Lane>, socket: &TcpSocket) -> Option<u64> {
        let mut table = lock(&self.table);
        let token = Some(table.last_token + 1).filter(|_| table.lanes.len() < MAX_LANES)?;
        table.epoll.as_ref()?.add_disarmed(socket.fd().raw(), token).ok()?;
        table.last_token = token;
        table.lanes.insert(token, lane.clone());
        Some(token)
    }

    /// Has the lane `announce` that its socket has `data` or `room`, once.
    pub(super) fn arm_lane(&self, token: u64, socket: &TcpSocket, data: bool, room: bool) {
        self.epoll().inspect(|epoll| epoll.arm(socket.fd().raw(), token, data, room));
    }

    pub(super) fn remove_lane(&self, token: u64, socket: &TcpSocket) {
        let mut table = lock(&self.table);
        table.epoll.iter().for_each(|epoll| _ = epoll.remove(socket.fd().raw()));
        table.lanes.remove(&token);
    }

    pub(super) fn lanes(&self) -> Vec<Arc<Lane>> {
        lock(&self.table).lanes.values().cloned().collect()
    }

    /// A socket that was `dialled` has that number in its route. No thread sees it until it has been `prepare`d.
    fn add(
        &self,
        tcp: TcpSocket,
        remote: SocketAddr,
        dialled: Option<u64>,
        prepare: impl FnOnce(&Socket),
    ) -> io::Result<Arc<Socket>> {
        let (mut table, tcp) = (lock(&self.table), Arc::new(tcp));
        let this = self.this.upgrade().ok_or(io::ErrorKind::NotConnected)?;
        table.last_token += 1;
        let (token, number) = (table.last_token, dialled.unwrap_or(table.last_token));
        let route = Address::Tcp { remote, socket: number };
        let socket = Arc::new(Socket::new(this, tcp.clone(), route, token, dialled.is_none()));
        prepare(&socket);
        table.watch(&tcp, token)?;
        table.by_token.insert(token, socket.clone());
        table.by_route.insert((number, remote), socket.clone());
        table.unattached.insert(token, socket.clone());
        table.accepted += usize::from(socket.is_accepted);
        drop(table);
        self.sweep_later();
        Ok(socket)
    }

    fn accept(&self) {
        let Some(listener) = lock(&self.table).listener.clone() else { return };
        let is_crowded = loop {
            if lock(&self.table).accepted >= MAX_UNATTACHED {
                break true;
            }
            match listener.accept().and_then(|(socket, remote)| self.add(socket, remote, None, |_| {})) {
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => break error.kind() != io::ErrorKind::WouldBlock,
            }
        };
        lock(&self.table).is_crowded = is_crowded;
        if is_crowded {
            self.sweep_later();
        }
    }

    pub fn get(&self, route: &Address) -> Option<Arc<Socket>> {
        let &Address::Tcp { remote, socket } = route else { return None };
        lock(&self.table).by_route.get(&(socket, remote)).cloned()
    }

    pub(super) fn has_attached(&self, id: u64, socket: &Arc<Socket>) {
        let mut table = lock(&self.table);
        table.settle(socket);
        table.by_id.insert(id, socket.clone());
    }

    pub(super) fn forget(&self, id: u64) {
        lock(&self.table).by_id.remove(&id);
    }

    /// The socket for a connection whose handshake has ended on `route`. Any other that it has dialled is closed.
    pub fn establish(&self, id: u64, route: &Address, knock: Arc<dyn Observer>) -> io::Result<Arc<Socket>> {
        self.get(route).inspect(|socket| _ = socket.attach(id));
        let socket = lock(&self.table).by_id.get(&id).cloned();
        let socket = socket.ok_or_else(|| io::Error::other("its TCP socket has ended"))?;
        self.close_dialled(id, Some(socket.token));
        let knock = socket.knock.get_or_init(|| knock);
        if socket.is_backlogged() {
            knock.changed();
        }
        Ok(socket)
    }

    /// Closes the sockets of a connection that will not run over TCP.
    pub fn discard(&self, id: u64) {
        let attached = lock(&self.table).by_id.remove(&id);
        attached.inspect(|socket| socket.shut(Error::CLOSED));
        self.close_dialled(id, None);
    }

    fn close_dialled(&self, id: u64, kept: Option<u64>) {
        let table = lock(&self.table);
        let from =
            table.by_route.range((id, ([0; 4], 0).into())..).take_while(|((number, _), _)| *number == id);
        let dialled: Vec<_> = from.map(|(_, socket)| socket.clone()).collect();
        drop(table);
        let is_unwanted = |socket: &&Arc<Socket>| !socket.is_accepted && kept != Some(socket.token);
        dialled.iter().filter(is_unwanted).for_each(|socket| socket.shut(Error::CLOSED));
    }

    pub(super) fn remove(&self, socket: &Socket, tcp: &TcpSocket) {
        let mut table = lock(&self.table);
        // Closing is not enough while a child that is about to `exec` has a copy of the descriptor.
        table.epoll.iter().for_each(|epoll| _ = epoll.remove(tcp.fd().raw()));
        table.settle(socket);
        table.by_token.remove(&socket.token);
        if let Address::Tcp { remote, socket } = socket.route {
            table.by_route.remove(&(socket, remote));
        }
    }

    pub(super) fn epoll(&self) -> Option<Arc<Epoll>> {
        lock(&self.table).epoll.clone()
    }

    /// Serves a batch of the sockets that have changed. Returns whether there were any.
    pub(super) fn serve_changed(&self, patient: Option<u64>) -> bool {
        let Some(changes) = self.epoll().map(|epoll| epoll.take_changes()) else { return false };
        let has_any = changes.len() > 0;
        for (token, has_ended) in changes {
            let socket = lock(&self.table).by_token.get(&token).cloned();
            match socket {
                Some(socket) => {
                    if has_ended {
                        socket.inbound.lock().has_hung_up = true;
                    }
                    socket.send_backlog();
                    socket.receive(patient);
                }
                None if token == LISTENER => self.accept(),
                None => {
                    let lane = lock(&self.table).lanes.get(&token).cloned();
                    lane.inspect(|lane| lane.announce());
                }
            }
        }
        has_any
    }

    /// Ends the handshakes that stand still, and accepts the clients that had to wait. Returns whether to come again.
    pub(super) fn sweep(&self, now: u64) -> bool {
        let table = lock(&self.table);
        let (waiting, is_crowded) =
            (table.unattached.values().cloned().collect::<Vec<_>>(), table.is_crowded);
        drop(table);
        waiting.iter().for_each(|socket| socket.expire(now, is_crowded));
        if is_crowded {
            self.accept();
        }
        !waiting.is_empty()
    }

    pub(super) fn attached(&self) -> Vec<Arc<Socket>> {
        lock(&self.table)
            .by_token
            .values()
            .filter(|socket| socket.attached.get().is_some())
            .cloned()
            .collect()
    }

    /// The manager is about to take its events, having handled all that it took before.
    pub fn count_manager_round(&self) {
        self.manager_rounds.fetch_add(1, Relaxed);
    }

    pub(super) fn manager_round(&self) -> u64 {
        self.manager_rounds.load(Relaxed)
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut TcpStats)) {
        change(&mut lock(&self.table).stats);
    }

    pub fn stats(&self) -> TcpStats {
        let table = lock(&self.table);
        TcpStats {
            tcp_sockets: table.by_token.len() as u64,
            tcp_lanes: table.lanes.len() as u64,
            ..table.stats
        }
    }

    /// Closes every socket, and ends the thread.
    pub fn stop(&self) {
        let mut table = lock(&self.table);
        (table.epoll, table.listener) = (None, None);
        table.by_id.clear();
        let all: Vec<_> = table.by_token.values().cloned().collect();
        drop(table);
        all.iter().for_each(|socket| socket.shut(Error::CLOSED));
        self.lanes().iter().for_each(|lane| lane.close());
        self.schedule.lock().stop();
    }
}

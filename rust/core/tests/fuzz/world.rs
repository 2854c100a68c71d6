//! Two real endpoints in virtual time, and the program that uses their connections.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use burstwire_core::connection::{Connection, Terms};
use burstwire_core::endpoint::{Config, Endpoint};
use burstwire_core::operation::{Driver, Operation, Outcome};
use burstwire_core::sys::time::{Clock, MICROSECOND, MILLISECOND, SECOND};
use burstwire_core::transport::datagram::completion::QueueSizes;
use burstwire_core::transport::datagram::device::sim::{Conditions, Network};
use burstwire_core::transport::datagram::device::{Address, Device};
use burstwire_core::transport::datagram::engine::PeerPath;
use burstwire_core::transport::datagram::sealing::Encryption;
use burstwire_core::transport::protection::{Keys, Secret};
use burstwire_core::transport::shm::Host;
use burstwire_core::wake::wait::{Deadline, Wait};
use burstwire_core::{Error, PART, Result, Supply};

use super::input::Input;

/// The limit is far above the memory that a run may use, so an announced size must commit none.
pub const TERMS: Terms = Terms { window: 4096, max_message_size: 1 << 34 };
const READ_AHEAD: u64 = 1 << 20;
pub const PEER_TIMEOUT: u64 = SECOND;
/// The longest message that a program here sends, or has a buffer for.
const LONGEST: usize = 3 * PART;

static DATA: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(0);
    (0..LONGEST + 256).map(|_| random.u8(..)).collect()
});

pub fn message(number: usize, len: usize) -> &'static [u8] {
    &DATA[number % 256..][..len]
}

pub struct Node {
    pub endpoint: Arc<Endpoint>,
    pub address: Address,
    pub id: u64,
}

impl Node {
    pub fn counter(&self, name: &str) -> u64 {
        self.endpoint.counters().iter().find(|(other, _)| *other == name).expect("no such counter").1
    }

    pub fn establish(&self, id: u64, peer: &Node) -> End {
        let transport = if self.endpoint.shm.is_some() { "shm" } else { "sim" };
        let mtu_ladder = vec![1472, 1024, 512];
        let path = PeerPath {
            route: peer.address,
            endpoint: peer.id,
            initial_mtu: 1024,
            mtu_ladder,
            features: u32::MAX,
        };
        let connection = self.endpoint.establish(id, "connection", transport, path, TERMS).unwrap();
        End { connection, sent: Vec::new(), received: 0, failure: None }
    }
}

pub struct World {
    pub network: Arc<Network>,
    time: Arc<AtomicU64>,
    /// The endpoint under test, and its peers.
    pub nodes: Vec<Node>,
}

/// For the end of a connection that has this `id`. Its keys wear out quickly.
pub fn encryption(id: u64, remote_id: u64) -> Encryption {
    let [sending, receiving] = [id, remote_id].map(|id| Secret([id as u8; 32]));
    let keys = Keys { sending, receiving, epoch_bits: 10 };
    Encryption { keys, peer_token: *b"never by chance!", is_clear_on_fabric: false }
}

impl World {
    pub fn new() -> Self {
        let time = Arc::new(AtomicU64::new(SECOND));
        let (loss, duplicate, reorder, corrupt) = Default::default();
        let conditions = Conditions { loss, duplicate, reorder, corrupt, delay_ns: 0, mtu: 1472 };
        Self { network: Network::new(0, conditions, Clock::Manual(time.clone())), time, nodes: Vec::new() }
    }

    /// The node's port is its place in `nodes`, plus one.
    pub fn add_node(&mut self, id: u64, shm: Option<Arc<Host>>) {
        let device = self.network.bind(self.nodes.len() as u16 + 1).unwrap();
        let sizes = QueueSizes { qp_size: 16, tx_burst: 4, max_inline: 0 };
        let clock = self.network.clock.clone();
        let config =
            Config { id, sizes, peer_timeout: PEER_TIMEOUT, spin_time: 0, read_ahead: READ_AHEAD, clock };
        let address = device.local_address();
        let endpoint = Endpoint::start(vec![Box::new(device)], shm, config).unwrap();
        self.nodes.push(Node { endpoint, address, id });
    }

    /// A connection that is `id` at the first node, and `id + 1` at the `peer`.
    pub fn open(&self, id: u64, peer: usize, is_encrypted: bool) {
        let (near, far) = (&self.nodes[0], &self.nodes[peer]);
        for (ours, theirs, id, remote_id) in [(near, far, id, id + 1), (far, near, id + 1, id)] {
            let encryption = is_encrypted.then(|| encryption(id, remote_id));
            ours.endpoint.open(id, remote_id, theirs.address, TERMS.window, encryption.as_ref());
        }
    }

    pub fn establish(&self, id: u64, peer: usize) -> [End; 2] {
        let (near, far) = (&self.nodes[0], &self.nodes[peer]);
        [near.establish(id, far), far.establish(id + 1, near)]
    }

    /// Lets time pass. The endpoints must come to rest at every moment of it.
    pub fn run(&self, duration: u64) {
        let end = self.time.load(Relaxed) + duration;
        loop {
            let now = self.time.load(Relaxed);
            let mut rounds = std::iter::repeat_with(|| self.round()).take(1000);
            let next = rounds.find(|&next| next > now).expect("an endpoint never comes to rest");
            if now == end {
                return;
            }
            self.time.store(next.max(now + 20 * MICROSECOND).min(end), Relaxed);
        }
    }

    /// Returns when the next one is needed.
    fn round(&self) -> u64 {
        let due = self.nodes.iter().map(|node| node.endpoint.drive()).min();
        let arrivals = (1..=self.nodes.len()).map(|port| self.network.next_arrival(port as u16));
        arrivals.chain(due).min().expect("there are nodes")
    }

    /// Shows that nothing was lost on a connection, and that it still works both ways.
    pub fn check_unharmed(&self, [near, far]: &mut [End; 2]) {
        let mut owed = [true; 2];
        for round in 0.. {
            assert!(round < 2000, "a connection is stuck");
            owed = [owed[0] && !near.send(100), owed[1] && !far.send(100)];
            self.run(MILLISECOND);
            while near.expect(&far.sent) || far.expect(&near.sent) {}
            assert_eq!((&near.failure, &far.failure), (&None, &None));
            if owed == [false; 2] && (near.received, far.received) == (far.sent.len(), near.sent.len()) {
                return;
            }
        }
    }
}

/// Runs a call with a timeout of zero. It asks every 50 ms whether it was interrupted, which shows a hang.
pub fn without_waiting<T>(call: impl FnOnce(&mut Wait) -> T) -> T {
    let mut slices = 0;
    let interrupted = &mut || {
        slices += 1;
        assert!(slices < 200, "a call ignores its timeout");
        false
    };
    call(&mut Wait::new(&mut Deadline::after(0), Some(interrupted)))
}

/// Runs an operation with a timeout of zero.
pub fn finish(operation: Result<Operation>) -> Result<Outcome> {
    match without_waiting(|wait| operation?.run(wait))? {
        Supply::Ready(outcome) => Ok(outcome),
        Supply::Needs(_) => unreachable!("every receive here brings its buffer"),
    }
}

/// One end of a connection.
pub struct End {
    pub connection: Arc<Connection>,
    /// The length of each message sent.
    pub sent: Vec<usize>,
    pub received: usize,
    /// What a receive has failed with.
    pub failure: Option<Error>,
}

impl End {
    /// Returns whether it went. What would have to wait is withdrawn.
    pub fn send(&mut self, len: usize) -> bool {
        let message = message(self.sent.len(), len);
        let went = self.connection.try_send(&[message])
            || finish(self.connection.send(Driver::Thread, Box::new(message.to_vec()))).is_ok();
        self.connection.returns().pop();
        self.sent.extend(went.then_some(len));
        went
    }

    /// A message, if all of one is there. Half of one is put back.
    pub fn receive(&mut self) -> Option<Vec<u8>> {
        match self.try_receive() {
            Err(Error::Timeout | Error::TooSmall { .. }) if self.failure.is_none() => None,
            Err(error) => {
                self.failure = Some(error);
                None
            }
            Ok(message) => {
                assert!(self.failure.is_none(), "a stream went on after it had failed");
                self.received += 1;
                Some(message)
            }
        }
    }

    fn try_receive(&self) -> Result<Vec<u8>> {
        let connection = &self.connection;
        let Outcome::Size(size) = finish(connection.next_size(Driver::Thread))? else { unreachable!() };
        assert!(size as u64 <= TERMS.max_message_size);
        let buffer = Box::new(vec![MaybeUninit::<u8>::uninit(); size.min(LONGEST)]);
        let received = finish(connection.receive_into(Driver::Thread, buffer));
        let buffer: Box<Vec<MaybeUninit<u8>>> = connection.returns().pop().unwrap().downcast().unwrap();
        let Outcome::Size(len) = received? else { unreachable!() };
        // SAFETY: the receive has written so many bytes.
        Ok(buffer[..len].iter().map(|byte| unsafe { byte.assume_init() }).collect())
    }

    /// Receives a message if there is one, which must be the next of those that the peer has `sent`.
    pub fn expect(&mut self, sent: &[usize]) -> bool {
        let number = self.received;
        let Some(received) = self.receive() else { return false };
        assert!(number < sent.len(), "a message came that was never sent");
        assert!(received == message(number, sent[number]), "message {number} is not what was sent");
        true
    }

    /// Sends or receives, as the input chooses. With what the peer has `sent`, it checks what comes.
    pub fn act(&mut self, input: &mut Input, sent: Option<&[usize]>) {
        let len = match input.byte() {
            255 => LONGEST,
            252.. => PART + 1,
            short => [0, 1, 100, 2000, 4096, 4097][usize::from(short) % 6],
        };
        match (len, input.flag(), sent) {
            (len, true, _) => drop(self.send(len)),
            (_, false, Some(sent)) => drop(self.expect(sent)),
            (_, false, None) => drop(self.receive()),
        }
    }
}

/// `End::act` for either end of a connection, with checks if it is `intact`.
pub fn use_either([near, far]: &mut [End; 2], input: &mut Input, intact: bool) {
    let (end, peer) = if input.flag() { (near, far) } else { (far, near) };
    end.act(input, intact.then_some(&peer.sent));
}

//! A port with its queues and memory, for the tests that need a device.

#![allow(unsafe_code, reason = "posting lends memory to the device")]
#![allow(dead_code, reason = "each test program uses a part")]

use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use burstwire_verbs::*;

pub const QKEY: u32 = 0x0b57_0001;
pub const DEPTH: u32 = 32;
pub const PATIENCE: Duration = Duration::from_secs(30);
/// The distance between the buffers of a `Node`.
const SLOT: usize = 8192;

pub fn open(wanted: &Wanted) -> Context {
    Context::open(&choose(wanted).unwrap()).unwrap()
}

/// Bytes that differ by seed, and do not repeat at any power of two.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = (0..251).map(|index| (index + seed) as u8).collect::<Vec<_>>().repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

pub fn readable(fd: impl AsFd, within: Duration) -> bool {
    let mut entry = libc::pollfd { fd: fd.as_fd().as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry.
    unsafe { libc::poll(&mut entry, 1, within.as_millis() as i32) == 1 }
}

pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn poll(queue: &CompletionQueue) -> Option<Completion> {
    queue.poll(&mut [Completion::default()]).unwrap().first().copied()
}

pub fn next(queue: &CompletionQueue) -> Completion {
    eventually("a completion", || poll(queue))
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("it was accepted");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// Registered bytes. They are leaked, so they outlive every request that names them.
pub struct Memory {
    start: *mut u8,
    pub region: MemoryRegion,
}

impl Memory {
    pub fn new(domain: &ProtectionDomain, bytes: Vec<u8>, access: Access) -> Result<Self> {
        let (len, start) = (bytes.len(), bytes.leak().as_mut_ptr());
        // SAFETY: the memory is never freed.
        Ok(Self { start, region: unsafe { domain.register(start, len, access) }? })
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        self.region.buffer(offset, len as u32);
        // SAFETY: the range has just been checked, and the tests read only what has completed.
        unsafe { std::slice::from_raw_parts(self.start.add(offset), len) }.to_vec()
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Buffer {
        let buffer = self.region.buffer(offset, bytes.len() as u32);
        // SAFETY: the range has just been checked, and the tests write only what is not posted.
        unsafe { self.start.add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
        buffer
    }
}

/// A UD queue pair with `DEPTH` receives posted.
pub struct Node {
    pub pair: UdQueuePair,
    pub context: Context,
    pub domain: ProtectionDomain,
    pub channel: CompletionChannel,
    pub sent: CompletionQueue,
    pub received: CompletionQueue,
    pub outbox: Memory,
    pub inbox: Memory,
}

impl Node {
    pub const CONFIG: UdConfig =
        UdConfig { send_depth: DEPTH, recv_depth: DEPTH, max_inline: 64, qkey: QKEY };

    pub fn new(wanted: &Wanted) -> Self {
        let context = open(wanted);
        let domain = ProtectionDomain::new(&context).unwrap();
        let channel = CompletionChannel::new(&context).unwrap();
        let [sent, received] =
            [(); 2].map(|()| CompletionQueue::new(&context, DEPTH, Some(&channel)).unwrap());
        let pair = UdQueuePair::new(&domain, &sent, &received, &Self::CONFIG).unwrap();
        let slab = |access| Memory::new(&domain, vec![0; DEPTH as usize * SLOT], access).unwrap();
        let (outbox, inbox) = (slab(Access::LocalRead), slab(Access::LocalWrite));
        let mut node = Self { pair, context, domain, channel, sent, received, outbox, inbox };
        (0..DEPTH).for_each(|slot| node.stage_receive(slot.into()).unwrap());
        assert_eq!(node.pair.post_receives(), Ok(DEPTH as usize));
        node
    }

    pub fn any() -> Self {
        Self::new(&Wanted::default())
    }

    pub fn route_to(&self, address: PortAddress, queue_pair: u32) -> Destination {
        let handle = AddressHandle::new(&self.domain, &Route::new(address)).unwrap();
        Destination { handle, queue_pair, qkey: QKEY }
    }

    pub fn destination(&self, peer: &Self) -> Destination {
        self.route_to(peer.context.address(), peer.pair.number())
    }

    pub fn stage_receive(&mut self, slot: u64) -> Result<()> {
        let buffer = self.inbox.region.buffer(slot as usize * SLOT, self.pair.limits().recv_len);
        // SAFETY: the slot is read only after its completion.
        unsafe { self.pair.stage_receive(slot, buffer) }
    }

    pub fn stage(
        &mut self,
        id: u64,
        bytes: &[u8],
        to: &Destination,
        signalled: bool,
        inline: bool,
    ) -> Result<()> {
        let buffer = self.outbox.write((id % u64::from(DEPTH)) as usize * SLOT, bytes);
        // SAFETY: the slot is written again only `DEPTH` sends later.
        unsafe { self.pair.stage_send(SendRequest { id, buffer, to, signalled, inline }) }
    }

    /// Sends one datagram and waits for its completion.
    pub fn send(&mut self, bytes: &[u8], to: &Destination) {
        self.stage(0, bytes, to, true, false).unwrap();
        assert_eq!(self.pair.post_sends(), Ok(1));
        next(&self.sent).result().unwrap();
    }

    /// Takes one datagram if there is one, and posts its buffer again.
    pub fn try_receive(&mut self) -> Option<(Datagram, Vec<u8>)> {
        let completion = poll(&self.received)?;
        let offset = completion.id() as usize * SLOT;
        let header = self.inbox.read(offset, GRH_LEN).try_into().unwrap();
        let datagram = self.pair.datagram(&completion, &header).unwrap();
        let payload = self.inbox.read(offset + GRH_LEN, datagram.len as usize);
        self.stage_receive(completion.id()).unwrap();
        assert_eq!(self.pair.post_receives(), Ok(1));
        Some((datagram, payload))
    }

    pub fn receive(&mut self) -> (Datagram, Vec<u8>) {
        eventually("a datagram", || self.try_receive())
    }
}

/// An RC queue pair on a device of its own.
pub struct Reader {
    pub pair: RcQueuePair,
    pub domain: ProtectionDomain,
    pub queue: CompletionQueue,
}

impl Reader {
    pub fn new(mtu: Mtu) -> Self {
        let domain = ProtectionDomain::new(&open(&Wanted::default())).unwrap();
        let queue = CompletionQueue::new(domain.context(), DEPTH, None).unwrap();
        let pair = RcQueuePair::new(&domain, &queue, &RcConfig { depth: DEPTH, mtu }).unwrap();
        Self { pair, domain, queue }
    }

    pub fn connect(&mut self, peer: &Self, timers: &RcTimers) -> Result<Mtu> {
        self.pair.connect(&Route::new(peer.domain.context().address()), &peer.pair.offer(), timers)
    }

    pub fn connected(timers: &RcTimers) -> (Self, Self) {
        let (mut a, mut b) = (Self::new(Mtu::MAX), Self::new(Mtu::MAX));
        a.connect(&b, timers).unwrap();
        b.connect(&a, timers).unwrap();
        (a, b)
    }

    pub fn post(&mut self, id: u64, into: Buffer, from: RemoteBuffer) -> Result<()> {
        // SAFETY: every buffer of the tests is a `Memory`, read only after its completion.
        unsafe { self.pair.post_read(id, into, from) }
    }

    pub fn read(&mut self, from: RemoteBuffer, len: usize) -> std::result::Result<Vec<u8>, Failure> {
        let target = Memory::new(&self.domain, vec![0; len], Access::LocalWrite).unwrap();
        self.post(0, target.region.buffer(0, len as u32), from).unwrap();
        next(&self.queue).result().map(|()| target.read(0, len))
    }
}

//! Tests for any InfiniBand or RoCE port. They send only to that port itself.
//!
//!     cargo test -p burstwire-verbs --test device -- --ignored

#![allow(unsafe_code, reason = "posting lends memory to the device")]

mod common;

use std::time::Duration;

use burstwire_verbs::ErrorKind::{Invalid, QueueFull, Unavailable};
use burstwire_verbs::*;
use common::*;

#[test]
#[ignore = "needs an RDMA device"]
fn a_choice_that_no_longer_holds_is_refused() {
    let choice = select(&devices().unwrap(), &Wanted::default()).unwrap();
    assert_refused(Context::open(&Choice { device: "gone0".into(), ..choice.clone() }), Unavailable, "gone0");
    assert_refused(Context::open(&Choice { port: 0, ..choice.clone() }), Unavailable, "no port 0");
    let gid = GidEntry { index: 255, ..choice.gid };
    assert_refused(Context::open(&Choice { gid, ..choice }), Unavailable, "no GID at index 255");
}

#[test]
#[ignore = "needs an RDMA device"]
fn datagrams_of_each_size_arrive_and_can_be_answered() {
    let (mut a, mut b) = (Node::any(), Node::any());
    let to = a.destination(&b);
    let mtu = a.pair.limits().mtu as usize;
    for len in [0, 1, 63, mtu - 1, mtu] {
        a.send(&pattern(len, len), &to);
        let (datagram, payload) = b.receive();
        assert_eq!((payload, datagram.queue_pair), (pattern(len, len), a.pair.number()));
        b.send(b"answer", &b.route_to(datagram.from, datagram.queue_pair));
        assert_eq!(a.receive().1, b"answer");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_batch_arrives_in_order_and_only_signalled_sends_complete() {
    let (mut a, mut b) = (Node::any(), Node::any());
    let to = a.destination(&b);
    assert_eq!(a.pair.post_sends(), Ok(0));
    for first in (0..320).step_by(16) {
        for id in first..first + 16 {
            a.stage(id, &pattern(id as usize, 50), &to, id % 8 == 7, id % 2 == 0).unwrap();
        }
        assert_eq!(a.pair.post_sends(), Ok(16));
        for id in first..first + 16 {
            assert_eq!(b.receive().1, pattern(id as usize, 50));
        }
        for id in [first + 7, first + 15] {
            let done = next(&a.sent);
            assert_eq!((done.id(), done.queue_pair(), done.result()), (id, a.pair.number(), Ok(())));
        }
    }
    assert!(poll(&a.sent).is_none());
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_inline_send_of_the_granted_size_needs_no_registration() {
    let (a, mut b) = (Node::any(), Node::any());
    let queue = CompletionQueue::new(&a.context, 2 * DEPTH, None).unwrap();
    let config = UdConfig { max_inline: u32::MAX, ..Node::CONFIG };
    let mut pair = UdQueuePair::new(&a.domain, &queue, &queue, &config).unwrap();
    let len = pair.limits().max_inline;
    assert!((64..=4096).contains(&len), "{len}");

    let mut bytes = pattern(1, len as usize);
    let buffer = Buffer { address: bytes.as_ptr() as u64, len, lkey: 0 };
    let request = SendRequest { id: 1, buffer, to: &a.destination(&b), signalled: true, inline: true };
    // SAFETY: the bytes stay as they are until the doorbell.
    unsafe { pair.stage_send(request) }.unwrap();
    assert_eq!(pair.post_sends(), Ok(1));
    bytes.fill(0);
    assert_eq!(b.receive().1, pattern(1, len as usize));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_send_outlives_its_address_handle() {
    let (mut a, mut b) = (Node::any(), Node::any());
    for round in 0..10 {
        for id in 0..DEPTH {
            let to = a.destination(&b);
            a.stage(id.into(), &[round, id as u8], &to, id == DEPTH - 1, false).unwrap();
        }
        assert_eq!(a.pair.post_sends(), Ok(DEPTH as usize));
        (0..DEPTH).for_each(|id| assert_eq!(b.receive().1, [round, id as u8]));
        next(&a.sent).result().unwrap();
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_bad_request_is_refused_and_leaves_the_batch_alone() {
    let (mut a, mut b) = (Node::any(), Node::any());
    let to = a.destination(&b);
    let UdLimits { mtu, max_inline, recv_len, .. } = *a.pair.limits();
    a.stage(0, b"kept", &to, true, false).unwrap();
    assert_refused(
        a.stage(1, &vec![0; mtu as usize + 1], &to, true, false),
        Invalid,
        &format!("MTU of {mtu}"),
    );
    assert_refused(a.stage(1, &vec![0; max_inline as usize + 1], &to, true, true), Invalid, "inline");
    assert_refused(a.stage(1, b"", &b.destination(&a), true, false), Invalid, "another domain");
    let nobody = Destination { queue_pair: 1 << 24, ..to };
    assert_refused(a.stage(1, b"", &nobody, true, false), Invalid, "0x1000000");
    // SAFETY: the buffer is refused.
    assert_refused(
        unsafe { a.pair.stage_receive(0, a.inbox.region.buffer(0, recv_len - 1)) },
        Invalid,
        "too short",
    );
    assert_eq!(a.pair.post_sends(), Ok(1));
    assert_eq!(b.receive().1, b"kept");
}

#[test]
#[ignore = "needs an RDMA device"]
fn impossible_queues_and_regions_are_refused() {
    let (a, b) = (Node::any(), Node::any());
    let DeviceLimits { max_cqe, max_qp_wr, .. } = *a.context.limits();
    for size in [0, max_cqe + 1] {
        assert_refused(CompletionQueue::new(&a.context, size, None), Invalid, &format!("1 to {max_cqe}"));
    }
    assert_refused(CompletionQueue::new(&a.context, 1, Some(&b.channel)), Invalid, "another context");
    assert_refused(Memory::new(&a.domain, Vec::new(), Access::LocalRead), Invalid, "0 bytes");

    let queue = CompletionQueue::new(&a.context, 2 * DEPTH, None).unwrap();
    let make = |config| UdQueuePair::new(&a.domain, &queue, &queue, &config);
    assert_refused(make(UdConfig { qkey: 0x8001_0000, ..Node::CONFIG }), Invalid, "privilege");
    assert_refused(
        make(UdConfig { send_depth: max_qp_wr + 1, ..Node::CONFIG }),
        Invalid,
        &format!("1 to {max_qp_wr}"),
    );
    assert_refused(UdQueuePair::new(&b.domain, &queue, &queue, &Node::CONFIG), Invalid, "another context");
    let whole = UdConfig { send_depth: queue.capacity() - DEPTH, ..Node::CONFIG };
    let first = make(whole).unwrap();
    assert_refused(make(Node::CONFIG), Invalid, "overrun");
    drop(first);
    make(whole).unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_batch_that_fills_the_queue_says_how_much_was_posted() {
    let mut a = Node::any();
    // A device may grant more than was asked, and all of that is flushed below.
    let queue = CompletionQueue::new(&a.context, 1024, None).unwrap();
    a.pair = UdQueuePair::new(&a.domain, &queue, &queue, &Node::CONFIG).unwrap();
    let mut total = 0;
    let failed = loop {
        (0..5).for_each(|slot| a.stage_receive(slot).unwrap());
        match a.pair.post_receives() {
            Ok(posted) => total += posted,
            Err(failed) => break failed,
        }
    };
    assert_eq!(failed.error.kind(), QueueFull, "{failed}");
    assert_eq!(a.pair.post_receives(), Ok(0));

    a.pair.set_error().unwrap();
    for index in 0..total + failed.posted {
        let flushed = next(&queue);
        assert_eq!(flushed.id(), index as u64 % 5);
        assert!(a.pair.datagram(&flushed, &[0; GRH_LEN]).unwrap_err().is_flush());
    }
    assert!(poll(&queue).is_none());
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_unsignalled_send_that_fails_completes_all_the_same() {
    let mut a = Node::any();
    let good = a.outbox.write(0, b"lost");
    let buffer = Buffer { lkey: good.lkey ^ 0x55, ..good };
    let request = SendRequest { id: 77, buffer, to: &a.destination(&a), signalled: false, inline: false };
    // SAFETY: the memory is never freed or written again.
    unsafe { a.pair.stage_send(request) }.unwrap();
    assert_eq!(a.pair.post_sends(), Ok(1));
    let done = next(&a.sent);
    assert_eq!(done.id(), 77);
    // Devices differ in which local error a wrong key is.
    let failure = done.result().unwrap_err();
    assert!(failure.to_string().starts_with("local "), "{failure}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn notification_is_one_shot_and_never_blocks() {
    let (mut a, mut b) = (Node::any(), Node::any());
    let (to, wakeup) = (a.destination(&b), Wakeup::new(&b.channel).unwrap());
    assert_eq!((b.channel.drain(), b.context.next_event()), (Ok(0), Ok(None)));
    for _ in 0..2 {
        b.received.arm().unwrap();
        assert!(!readable(&wakeup, Duration::ZERO));
        a.send(b"wakes", &to);
        assert!(readable(&wakeup, PATIENCE) && readable(&b.channel, Duration::ZERO));
        assert_eq!(b.channel.drain(), Ok(1));
        a.send(b"does not", &to);
        assert_eq!([b.receive().1, b.receive().1], [&b"wakes"[..], b"does not"]);
        assert_eq!(b.channel.drain(), Ok(0));
    }
    // A notification that nobody reads must not hold up the queue's destruction.
    b.received.arm().unwrap();
    a.send(b"unread", &to);
    assert!(readable(&wakeup, PATIENCE));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_forked_child_that_drops_everything_leaves_the_parent_working() {
    assert_ne!(fork_protection(), Ok(ForkProtection::Missing));
    let (mut a, mut b) = (Node::any(), Node::any());
    let to = a.destination(&b);
    // SAFETY: the child only frees memory, which the C library allows after `fork`, and then exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop((a, b, to));
            libc::_exit(0);
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    a.send(b"still here", &to);
    assert_eq!(b.receive().1, b"still here");
}

#[test]
#[ignore = "needs an RDMA device"]
fn reads_fetch_the_peers_bytes_at_the_smaller_mtu() {
    let small = Mtu::new(512).unwrap();
    let (mut a, mut b) = (Reader::new(Mtu::MAX), Reader::new(small));
    assert_eq!(
        (a.connect(&b, &RcTimers::default()), b.connect(&a, &RcTimers::default())),
        (Ok(small), Ok(small))
    );

    let (pieces, piece) = (DEPTH as usize, 10_001);
    let source = Memory::new(&b.domain, pattern(3, pieces * piece), Access::RemoteRead).unwrap();
    let target = Memory::new(&a.domain, vec![0; pieces * piece], Access::LocalWrite).unwrap();
    let start = source.region.remote();
    for index in 0..pieces {
        let from = RemoteBuffer { address: start.address + (index * piece) as u64, ..start };
        a.post(index as u64, target.region.buffer(index * piece, piece as u32), from).unwrap();
    }
    for index in 0..pieces {
        let done = next(&a.queue);
        assert_eq!((done.id(), done.result()), (index as u64, Ok(())));
    }
    assert!(target.read(0, pieces * piece) == pattern(3, pieces * piece));
}

#[test]
#[ignore = "needs an RDMA device"]
fn read_only_memory_can_be_read_remotely() {
    static TEXT: [u8; 9] = *b"read-only";
    let (mut a, b) = Reader::connected(&RcTimers::default());
    // SAFETY: the memory is static.
    let region = unsafe { b.domain.register(TEXT.as_ptr(), TEXT.len(), Access::RemoteRead) }.unwrap();
    assert_eq!(a.read(region.remote(), TEXT.len()).unwrap(), TEXT);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_revoked_key_is_denied() {
    for revoke in [drop, |region: MemoryRegion| region.deregister().unwrap()] {
        let (mut a, b) = Reader::connected(&RcTimers::default());
        let source = Memory::new(&b.domain, pattern(4, 100), Access::RemoteRead).unwrap();
        let remote = source.region.remote();
        assert_eq!(a.read(remote, 100), Ok(pattern(4, 100)));
        revoke(source.region);
        let failure = a.read(remote, 100).unwrap_err();
        assert!(failure.is_denied(), "{failure}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn only_what_was_opened_to_the_peer_can_be_read() {
    for (access, len, same_domain) in
        [(Access::LocalWrite, 100, true), (Access::RemoteRead, 101, true), (Access::RemoteRead, 100, false)]
    {
        let (mut a, b) = Reader::connected(&RcTimers::default());
        let domain =
            if same_domain { b.domain.clone() } else { ProtectionDomain::new(b.domain.context()).unwrap() };
        let source = Memory::new(&domain, pattern(5, 100), access).unwrap();
        let failure = a.read(source.region.remote(), len).unwrap_err();
        assert!(failure.is_denied(), "{access:?}, {len}, {same_domain}: {failure}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_read_from_a_stopped_peer_times_out_or_can_be_flushed() {
    let (mut a, b) = Reader::connected(&RcTimers { ack_timer: 1, ack_retry: 1, ..RcTimers::default() });
    let source = Memory::new(&b.domain, pattern(6, 100), Access::RemoteRead).unwrap();
    b.pair.set_error().unwrap();
    let failure = a.read(source.region.remote(), 100).unwrap_err();
    assert!(failure.is_timeout(), "{failure}");

    let (mut a, b) = Reader::connected(&RcTimers { ack_timer: 25, ..RcTimers::default() });
    let target = Memory::new(&a.domain, vec![0; 100], Access::LocalWrite).unwrap();
    b.pair.set_error().unwrap();
    a.post(9, target.region.buffer(0, 100), source.region.remote()).unwrap();
    a.pair.set_error().unwrap();
    let done = next(&a.queue);
    assert!(done.id() == 9 && done.result().unwrap_err().is_flush());
}

#[test]
#[ignore = "needs an RDMA device"]
fn bad_connections_and_reads_are_refused() {
    let (mut a, b) = (Reader::new(Mtu::MAX), Reader::new(Mtu::MAX));
    let (timers, offer, route) =
        (RcTimers::default(), b.pair.offer(), Route::new(b.domain.context().address()));
    let (nothing, nowhere) = (Buffer { address: 0, len: 0, lkey: 0 }, RemoteBuffer { address: 0, rkey: 0 });
    assert_refused(a.post(0, nothing, nowhere), Invalid, "not connected");
    assert_refused(a.connect(&b, &RcTimers { ack_retry: 8, ..timers }), Invalid, "ack_retry must be 0 to 7");
    assert_refused(
        a.pair.connect(&route, &RcOffer { psn: 1 << 24, ..offer }, &timers),
        Invalid,
        "sequence number",
    );
    assert_refused(a.pair.connect(&route, &RcOffer { reads: 0, ..offer }, &timers), Invalid, "RDMA reads");
    a.connect(&b, &timers).unwrap();
    assert_refused(a.connect(&b, &timers), Invalid, "connected already");
    let len = a.domain.context().port().max_msg_sz + 1;
    assert_refused(a.post(0, Buffer { len, ..nothing }, nowhere), Invalid, "max_msg_sz");
}

#[test]
#[ignore = "needs an RDMA device"]
fn sequence_numbers_are_not_fixed() {
    let numbers = [(); 4].map(|()| Reader::new(Mtu::MAX).pair.offer().psn);
    assert!(numbers.iter().all(|&psn| psn < 1 << 24) && numbers.iter().any(|&psn| psn != numbers[0]));
}

//! Tests that change the host's links, or know what it has. `tests/rdma/test_verbs.py` runs them, one at a
//! time, in the Soft-RoCE guest.

mod common;

use std::process::Command;

use burstwire_verbs::*;
use common::*;

fn lab(name: &str) -> String {
    std::env::var(format!("LAB_{name}")).expect("this test runs only in the lab's guest")
}

fn shell(command: &str) -> String {
    lab("LINK");
    let output = Command::new("sh").args(["-ec", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn on_ip(variable: &str) -> PortAddress {
    PortAddress { gid: format!("::ffff:{}", lab(variable)).parse().unwrap(), lid: 0 }
}

mod alone {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn the_survey_agrees_with_ibv_devinfo() {
        let report = shell("ibv_devinfo -v");
        let reported = |name: &str| {
            let value =
                report.lines().find_map(|line| line.trim().strip_prefix(&format!("{name}:"))).unwrap();
            value.split_whitespace().next().unwrap()
        };
        let [device] = &devices().unwrap()[..] else { panic!("the guest has one device") };
        let (limits, port) = (device.limits, &device.ports[0]);
        let ours = [
            ("hca_id", device.name.clone()),
            ("fw_ver", device.firmware.clone()),
            ("max_qp", limits.max_qp.to_string()),
            ("max_qp_wr", limits.max_qp_wr.to_string()),
            ("max_cqe", limits.max_cqe.to_string()),
            ("max_mr", limits.max_mr.to_string()),
            ("max_mr_size", format!("{:#x}", limits.max_mr_size)),
            ("max_ah", limits.max_ah.to_string()),
            ("max_qp_rd_atom", limits.max_qp_rd_atom.to_string()),
            ("max_qp_init_rd_atom", limits.max_qp_init_rd_atom.to_string()),
            ("local_ca_ack_delay", limits.local_ca_ack_delay.to_string()),
            ("active_mtu", port.active_mtu.bytes().to_string()),
            ("max_mtu", port.max_mtu.bytes().to_string()),
            ("max_msg_sz", format!("{:#x}", port.max_msg_sz)),
            ("link_layer", port.link_layer.to_string()),
        ];
        for (name, value) in ours {
            assert_eq!(value, reported(name), "{name}");
        }
        assert_eq!(format!("{:016x}", device.guid), reported("node_guid").replace(':', ""));
        assert!(port.gids[0].gid.is_unicast_link_local());
        assert_eq!(open(&Wanted::default()).address(), on_ip("ADDRESS"));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_gid_after_a_gap_is_found_and_names_the_sender_in_either_family() {
        let has = |count| {
            eventually("the GID table", || (devices().unwrap()[0].ports[0].gids.len() == count).then_some(()))
        };
        for (count, address) in (3..).zip(["10.78.0.1/24", "fd77::1/64 nodad", "10.79.0.1/24"]) {
            shell(&format!("ip address add {address} dev $LAB_LINK"));
            has(count);
        }
        shell("ip address del 10.78.0.1/24 dev $LAB_LINK");
        has(4);
        for (ip, index) in [("fd77::1", 3), ("10.79.0.1", 4)] {
            let wanted = Wanted { local_ip: Some(ip.parse().unwrap()), ..Wanted::default() };
            let (mut a, mut b) = (Node::new(&wanted), Node::new(&wanted));
            assert_eq!(a.context.gid().index, index);
            a.send(b"hello", &a.destination(&b));
            assert_eq!(b.receive().0.from.to_string(), ip);
        }
        shell("ip address del fd77::1/64 dev $LAB_LINK; ip address del 10.79.0.1/24 dev $LAB_LINK");
        has(2);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_port_that_goes_down_wakes_the_sleeper_and_is_passed_over() {
        let node = Node::any();
        let wakeup = Wakeup::new(&node.channel).unwrap();
        let wait_for = |event| {
            while node.context.next_event().unwrap() != Some(event) {
                assert!(readable(&wakeup, PATIENCE), "no {event:?}");
            }
        };
        shell("ip link set $LAB_LINK down");
        assert!(readable(&wakeup, PATIENCE));
        wait_for(Event::PortDown);
        assert_eq!(node.context.query_port().unwrap().state, PortState::Down);
        assert_refused(
            select(&devices().unwrap(), &Wanted::default()),
            ErrorKind::Unavailable,
            "rxe0 port 1 is down",
        );
        shell("ip link set $LAB_LINK up");
        wait_for(Event::PortUp);
        eventually("the GIDs", || (node.context.query_port().unwrap().gids.len() == 2).then_some(()));
    }

    #[test]
    #[ignore = "needs the lab"]
    fn parents_dropped_first_still_leave_nothing_behind() {
        let census = || (shell("rdma resource show"), std::fs::read_dir("/proc/self/fd").unwrap().count());
        // Closing a device would sweep up what had failed to be destroyed, so this one stays open.
        let context = open(&Wanted::default());
        let before = census();
        let domain = ProtectionDomain::new(&context).unwrap();
        let channel = CompletionChannel::new(&context).unwrap();
        let queue = CompletionQueue::new(&context, 4 * DEPTH, Some(&channel)).unwrap();
        let memory = Memory::new(&domain, vec![0; 100], Access::LocalWrite).unwrap();
        let handle = AddressHandle::new(&domain, &Route::new(context.address())).unwrap();
        let ud = UdQueuePair::new(&domain, &queue, &queue, &Node::CONFIG).unwrap();
        let rc = RcQueuePair::new(&domain, &queue, &RcConfig { depth: 1, mtu: Mtu::MAX }).unwrap();
        let during = census();
        assert_ne!(during, before);
        drop((channel, domain, queue));
        assert_eq!(census(), during);
        drop((memory, handle, ud, rc));
        assert_eq!(census(), before);
    }
}

/// Runs with a limit of 64 KiB, and without `CAP_IPC_LOCK`.
mod limited {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn the_memlock_error_names_the_limit_the_need_and_the_fix() {
        assert_eq!(memlock_limit(), Some(65536));
        let domain = ProtectionDomain::new(&open(&Wanted::default())).unwrap();
        let register = |len| Memory::new(&domain, vec![0; len], Access::LocalWrite);
        let _held = register(1).unwrap();
        // A block this large is mapped by itself, a few bytes into a page, and so spans one page more.
        let words = "RLIMIT_MEMLOCK is 64 KiB, and must be at least 1032 KiB (4 KiB are pinned already): \
                     raise it with `ulimit -l`";
        assert_refused(register(1 << 20), ErrorKind::Memlock, words);
        register(32 << 10).unwrap();
    }
}

/// Runs in two guests at once, with active MTUs of 4096 and 1024, over a link that loses packets.
mod joined {
    use super::*;

    /// Tells the peer some numbers, and returns the peer's.
    fn exchange<const N: usize>(topic: &str, ours: [u64; N]) -> [u64; N] {
        let path = |address| format!("{}/{topic}-{}", lab("SHARE"), lab(address));
        std::fs::write(path("ADDRESS"), ours.map(u64::to_le_bytes).concat()).unwrap();
        let bytes =
            eventually(topic, || std::fs::read(path("PEER")).ok().filter(|bytes| bytes.len() == 8 * N));
        std::array::from_fn(|index| u64::from_le_bytes(bytes[8 * index..][..8].try_into().unwrap()))
    }

    #[test]
    #[ignore = "needs the lab"]
    fn a_datagram_beyond_the_receivers_mtu_does_it_no_harm() {
        let mut node = Node::any();
        let [number] = exchange("ud", [node.pair.number().into()]);
        let to = node.route_to(on_ip("PEER"), number as u32);
        // Enough of each that loss cannot take them all, and few enough for the posted receives.
        for len in [node.pair.limits().mtu as usize, 100] {
            (0..DEPTH / 2).for_each(|_| node.send(&pattern(len, len), &to));
        }
        let mut longest = 0;
        loop {
            let (datagram, payload) = node.receive();
            longest = longest.max(payload.len());
            assert_eq!((datagram.from, datagram.queue_pair), (on_ip("PEER"), number as u32));
            assert_eq!(payload, pattern(payload.len(), payload.len()));
            if payload.len() == 100 {
                break;
            }
        }
        // The virtual link does not hold arrivals to the receiver's MTU.
        assert_eq!(longest, if lab("RANK") == "0" { 1024 } else { 4096 });
    }

    #[test]
    #[ignore = "needs the lab"]
    fn reads_settle_on_the_smaller_mtu_and_survive_loss() {
        let mut reader = Reader::new(Mtu::MAX);
        let (rank, len) = (lab("RANK").parse::<usize>().unwrap(), 256 << 10);
        let source = Memory::new(&reader.domain, pattern(rank, len), Access::RemoteRead).unwrap();
        let (ours, RemoteBuffer { address, rkey }) = (reader.pair.offer(), source.region.remote());
        assert_eq!(ours.mtu.bytes(), [4096, 1024][rank]);
        let [queue_pair, psn, mtu, reads, rkey] = exchange(
            "rc",
            [ours.queue_pair, ours.psn, ours.mtu.bytes(), ours.reads.into(), rkey].map(u64::from),
        )
        .map(|n| n as u32);
        let theirs = RcOffer { queue_pair, psn, mtu: Mtu::new(mtu).unwrap(), reads: reads as u8 };
        let mtu = reader.pair.connect(&Route::new(on_ip("PEER")), &theirs, &RcTimers::default()).unwrap();
        assert_eq!(mtu.bytes(), 1024);
        let [address] = exchange("connected", [address]);
        assert!(reader.read(RemoteBuffer { address, rkey }, len).unwrap() == pattern(1 - rank, len));
        exchange("read", [0]);
    }
}

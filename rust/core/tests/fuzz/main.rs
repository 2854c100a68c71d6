//! Short, seeded runs of the fuzz targets. `rust/fuzz` puts the same modules under libFuzzer.

mod frames;
mod heap;
mod input;
mod packets;
mod ring;
mod world;

fn run_seeds(target: fn(&[u8]), count: u64) {
    for seed in 0..count {
        let mut random = fastrand::Rng::with_seed(seed);
        // A zero makes the plausible choice, and a run needs many of those to get far.
        let (len, zeros) = (random.usize(..600), random.u8(..200));
        let bytes: Vec<_> = (0..len).map(|_| if random.u8(..) < zeros { 0 } else { random.u8(..) }).collect();
        assert!(std::panic::catch_unwind(|| target(&bytes)).is_ok(), "seed {seed} fails");
    }
}

#[test]
fn packets_harm_only_their_own_connection() {
    run_seeds(packets::run, 2000);
}

#[test]
fn tcp_frames_deliver_nothing_false() {
    run_seeds(frames::run, 2000);
}

#[test]
fn shared_memory_harms_only_its_own_connection() {
    run_seeds(ring::run, 2000);
}

/// A ring that is full of withdrawn messages has no end, and none of them ever moves a byte.
#[test]
fn endless_withdrawals_do_not_outlast_a_timeout() {
    let (long, short, abort) = ([1, 0], [2, 0], [4, 0]);
    let (receive, select) = ([7, 1, 0, 0], [13, 0, 0, 0]);
    for (begin, call) in [(long, receive), (short, receive), (long, select), (short, select)] {
        // Two headers, over the whole ring.
        ring::run(&[&[0, 2][..], &begin, &abort, &[255], &call].concat());
    }
}

//! A group's board, with one slot for each member, so that every round but the first waits for room.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use loom::thread::spawn;

use super::{check, join};
use crate::sys::sync::AtomicBool;
use crate::sys::time::NEVER;
use crate::transport::shm::board::{Board, Seat, Shape};
use crate::transport::shm::region::Region;

fn board(members: usize, slots: usize) -> Arc<Board> {
    let shape = Shape { members, slots, stride: 40 };
    let [region, _] = Region::pair(shape.size());
    Board::new(region, shape)
}

/// Sleeps for as long as `awaited` names a member.
fn wait(board: &Board, mut awaited: impl FnMut() -> Option<usize>) {
    while let Some(member) = awaited() {
        let ticket = board.arm(member);
        if awaited() == Some(member) {
            board.sleep(member, ticket, NEVER);
        }
    }
}

/// In each round, the `writers` publish and all the others read them.
fn take_part(board: Arc<Board>, me: usize, writers: usize, rounds: u8) {
    let mut seat = Seat::new(board.clone(), me);
    for round in 1..=rounds {
        if me < writers {
            wait(&board, || seat.reader_of_next_slot());
            seat.write(0, &[round + me as u8]);
            seat.publish([round.into(), 0, 0]);
        } else {
            seat.pass();
        }
        for member in (0..writers).filter(|&member| member != me) {
            let (mut label, mut byte) = (None, [MaybeUninit::new(0)]);
            wait(&board, || (label = seat.label(member), label.is_none().then_some(member)).1);
            seat.read(member, 0, &mut byte, false);
            // SAFETY: it was initialised.
            let byte = unsafe { byte[0].assume_init() };
            assert_eq!((label, byte), (Some([round.into(), 0, 0]), round + member as u8));
        }
        seat.finish();
    }
}

fn model(members: usize, writers: usize, slots: usize, rounds: u8) {
    check(2, move || {
        let board = board(members, slots);
        let others = (1..members).map(|me| (board.clone(), me));
        let others: Vec<_> =
            others.map(|(board, me)| spawn(move || take_part(board, me, writers, rounds))).collect();
        take_part(board, 0, writers, rounds);
        join(others);
    });
}

#[test]
fn two_members_exchange_slots_without_a_race_or_a_lost_wake_up() {
    model(2, 2, 1, 2);
}

#[test]
fn a_writer_that_runs_ahead_waits_for_its_slowest_reader() {
    model(2, 1, 2, 3);
    model(3, 1, 1, 2);
}

#[test]
fn news_from_outside_the_board_wakes_a_sleeper() {
    check(3, || {
        let (board, has_news) = (board(2, 1), Arc::new(AtomicBool::default()));
        let (other, news) = (board.clone(), has_news.clone());
        let teller = spawn(move || (news.store(true, SeqCst), other.ring_all()).1);
        wait(&board, || (!has_news.load(SeqCst)).then_some(1));
        join([teller]);
    });
}

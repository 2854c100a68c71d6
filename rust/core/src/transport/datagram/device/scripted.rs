//! A send queue that does what it is told, for the public `SendRing`.

use std::collections::VecDeque;
use std::io;

use crate::transport::datagram::send_ring::{Completion, Request, SendQueue};

#[derive(Default)]
pub struct Scripted {
    auto_complete: bool,
    unfinished: VecDeque<Request>,
    completions: VecDeque<Completion>,
    log: Option<Vec<(Request, Vec<u8>)>>,
    /// How many of the next posts fail.
    pub failing_posts: u64,
}

impl Scripted {
    pub fn new(auto_complete: bool, record: bool) -> Self {
        Self { auto_complete, log: record.then(Vec::new), ..Self::default() }
    }

    /// Finishes up to `count` of the oldest requests, and returns how many there were.
    pub fn complete(&mut self, count: usize, fail: bool) -> usize {
        let count = count.min(self.unfinished.len());
        let visible = self.unfinished.drain(..count).filter(|request| request.signalled || fail);
        let error = fail.then_some(libc::EIO);
        self.completions.extend(visible.map(|request| Completion { slot: request.slot, error }));
        count
    }

    pub fn take_log(&mut self) -> Vec<(Request, Vec<u8>)> {
        self.log.as_mut().map(std::mem::take).unwrap_or_default()
    }
}

impl SendQueue for Scripted {
    type Item = Vec<u8>;

    fn size_of(item: &Vec<u8>) -> usize {
        item.len()
    }

    fn post(&mut self, request: Request, item: &Vec<u8>) -> io::Result<()> {
        if self.failing_posts > 0 {
            self.failing_posts -= 1;
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        if let Some(log) = &mut self.log {
            log.push((request, item.clone()));
        }
        self.unfinished.push_back(request);
        if self.auto_complete {
            self.complete(1, false);
        }
        Ok(())
    }

    fn poll(&mut self) -> Option<Completion> {
        self.completions.pop_front()
    }

    fn release(&mut self, _item: Vec<u8>, _error: Option<i32>) {}
}

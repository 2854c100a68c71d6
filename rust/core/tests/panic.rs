//! A panic on a thread of the library must not leave callers waiting for that thread.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use burstwire_core::Error;
use burstwire_core::connection::Terms;
use burstwire_core::endpoint::{Config, Endpoint};
use burstwire_core::operation::Driver;
use burstwire_core::sys::time::{Clock, SECOND};
use burstwire_core::transport::datagram::completion::QueueSizes;
use burstwire_core::transport::datagram::device::{Address, Device, DeviceLimits, Fault, Received, Transmit};
use burstwire_core::transport::datagram::engine::{Event, PeerPath};
use burstwire_core::transport::datagram::fragment::Fragment;
use burstwire_core::transport::datagram::send_ring::{Completion, Request};
use burstwire_core::wake::wait::{Deadline, Wait};

/// Carries nothing. Once its flag is set, it panics when the I/O thread polls it.
struct Faulty(Arc<AtomicBool>);

impl Device for Faulty {
    fn name(&self) -> &'static str {
        "faulty"
    }

    fn limits(&self) -> DeviceLimits {
        DeviceLimits {
            max_requests: 64,
            max_inline: 0,
            max_datagram: 1024,
            max_train: 1024,
            max_segments: 1,
            send_trains: 8,
            receive_buffers: 8,
            max_receive: 1024,
            receive_capacity: 8192,
            needs_checksum: false,
        }
    }

    fn local_address(&self) -> Address {
        Address::Ip { remote: "127.0.0.1:1".parse().unwrap(), local: None }
    }

    fn reaches(&self, _address: &Address) -> bool {
        true
    }

    fn post_send(&mut self, _request: Request, _transmit: Option<Transmit>) -> io::Result<()> {
        Err(io::Error::from_raw_os_error(libc::EIO))
    }

    fn post_recv(&mut self, _fragment: Fragment) {}

    fn doorbell(&mut self) {}

    fn poll_send(&mut self) -> Option<Completion> {
        None
    }

    fn poll_recv(&mut self, _arrivals: &mut Vec<Received>, _faults: &mut Vec<Fault>) {
        assert!(!self.0.load(SeqCst) || std::thread::current().name() != Some("burstwire-io"), "planted");
    }

    fn descriptor(&self) -> Option<RawFd> {
        None
    }
}

#[test]
fn a_panic_of_the_io_thread_fails_the_connections_and_tells_the_manager() {
    let is_broken = Arc::<AtomicBool>::default();
    let device = Faulty(is_broken.clone());
    let (route, sizes) = (device.local_address(), QueueSizes { qp_size: 64, tx_burst: 8, max_inline: 0 });
    let config =
        Config { id: 1, sizes, peer_timeout: 20 * SECOND, spin_time: 0, read_ahead: 0, clock: Clock::Real };
    let endpoint = Endpoint::start(vec![Box::new(device)], None, config).unwrap();
    let path = PeerPath { route, endpoint: 2, initial_mtu: 1024, mtu_ladder: vec![1024], features: 0 };
    endpoint.open(7, 8, route, 4096, None);
    let terms = Terms { window: 4096, max_message_size: 4096 };
    let connection = endpoint.establish(7, "connection", "sim", path, terms).unwrap();
    is_broken.store(true, SeqCst);

    let receive = connection.receive(Driver::Thread).unwrap();
    let result = receive.run(&mut Wait::new(&mut Deadline::after(60 * SECOND), None));
    let Err(Error::Lost(reason)) = result else { panic!("the receive did not fail") };
    assert!(reason.contains("burstwire-io") && reason.contains("planted"), "{reason}");
    assert!(
        endpoint.take_events().iter().any(|event| matches!(event, Event::Failed(text) if **text == *reason))
    );
    endpoint.stop();
}

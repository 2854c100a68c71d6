//! The key exchange, for the connection manager. No call releases the interpreter.

use burstwire_core::transport::datagram::sealing::{self, Token};
use burstwire_core::transport::noise::{self, Exchange};
use burstwire_core::transport::protection::EPOCH_BITS;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

fn failed(error: noise::Error) -> PyErr {
    PyValueError::new_err(format!("the key exchange has failed: {error}"))
}

/// One end of the exchange. Its calls raise `ValueError` for a message that is not genuine.
#[pyclass(module = "burstwire._core")]
pub struct Noise(Exchange);

/// What `Endpoint.open` needs to encrypt a connection.
#[pyclass(frozen, module = "burstwire._core")]
pub struct Encryption(pub sealing::Encryption);

#[pymethods]
impl Noise {
    #[new]
    #[pyo3(signature = (secret, prologue, is_client, /))]
    fn new(secret: &[u8], prologue: &[u8], is_client: bool) -> PyResult<Self> {
        Exchange::new(secret, prologue, is_client).map(Self).map_err(failed)
    }

    #[pyo3(signature = (payload, /))]
    fn write(&mut self, payload: &[u8]) -> PyResult<Vec<u8>> {
        self.0.write(payload).map_err(failed)
    }

    #[pyo3(signature = (message, /))]
    fn read(&mut self, message: &[u8]) -> PyResult<Vec<u8>> {
        self.0.read(message).map_err(failed)
    }

    /// Also returns the key of the manager's later messages.
    #[pyo3(signature = (peer_token, is_clear_on_fabric, epoch_bits, /))]
    fn finish(
        &mut self,
        peer_token: Token,
        is_clear_on_fabric: bool,
        epoch_bits: Option<u32>,
    ) -> PyResult<(Encryption, [u8; 32])> {
        let finished = self.0.finish(epoch_bits.unwrap_or(EPOCH_BITS).min(EPOCH_BITS));
        let (keys, control) = finished.ok_or_else(|| failed(noise::Error::Input))?;
        Ok((Encryption(sealing::Encryption { keys, peer_token, is_clear_on_fabric }), control.0))
    }
}

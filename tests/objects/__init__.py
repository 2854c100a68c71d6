"""Arrays, frames and objects, beyond what the conformance suite runs on every transport."""

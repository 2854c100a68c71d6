#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| burstwire_fuzz::frames::run(bytes));

//! Checks `sys` against the installed headers and library.

use std::ffi::CString;
use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use crate::library::library;
use crate::sys::*;

pub struct Struct {
    pub name: &'static str,
    pub relation: &'static str,
    pub size: usize,
    pub align: usize,
    /// Name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// Compiles one static assertion for each claim, and fails with the compiler's words.
fn compile(claims: &[String]) -> Result<(), String> {
    let mut source = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| format!("cc: {error}"))?;
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

/// An unmet need skips the test, but fails it in CI.
fn have<T>(need: &str, found: Result<T, impl std::fmt::Display>) -> Option<T> {
    let report = |reason| {
        assert!(std::env::var("CI").unwrap_or_default().is_empty(), "CI must have {need}: {reason}");
        // Unlike `eprintln!`, this is not captured.
        writeln!(std::io::stderr(), "skipped: needs {need}").unwrap();
    };
    found.map_err(report).ok()
}

fn have_headers() -> bool {
    have("a C compiler and libibverbs-dev", compile(&[])).is_some()
}

fn field_claim(name: &str, (field, offset, size): (&str, usize, usize)) -> String {
    format!("offsetof(struct {name}, {field}) == {offset} && sizeof(((struct {name} *)0)->{field}) == {size}")
}

fn c_type(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*mut ") {
        return format!("{} *", c_type(target));
    }
    match rust {
        "" | "c_void" => "void".into(),
        "*const c_char" => "const char *".into(),
        "c_int" => "int".into(),
        "c_uint" => "unsigned".into(),
        "u8" => "uint8_t".into(),
        "u16" => "uint16_t".into(),
        "u64" => "uint64_t".into(),
        "u32" => "uint32_t".into(),
        "usize" => "size_t".into(),
        name => format!("struct {name}"),
    }
}

#[test]
fn layouts_constants_and_signatures_match_the_headers() {
    if !have_headers() {
        return;
    }
    let mut claims = Vec::new();
    for Struct { name, relation, size, align, fields } in STRUCTS {
        claims.push(format!("{size} {relation} sizeof(struct {name})"));
        claims.push(format!("{align} == _Alignof(struct {name})"));
        let named = fields.iter().filter(|(field, ..)| !field.starts_with('_'));
        claims.extend(named.map(|&field| field_claim(name, field)));
    }
    let in_unions = [
        ("wr.rdma.remote_addr", offset_of!(ibv_send_wr, wr.rdma.remote_addr), 8),
        ("wr.rdma.rkey", offset_of!(ibv_send_wr, wr.rdma.rkey), 4),
        ("wr.ud.ah", offset_of!(ibv_send_wr, wr.ud.ah), 8),
        ("wr.ud.remote_qpn", offset_of!(ibv_send_wr, wr.ud.remote_qpn), 4),
        ("wr.ud.remote_qkey", offset_of!(ibv_send_wr, wr.ud.remote_qkey), 4),
    ];
    claims.extend(in_unions.map(|field| field_claim("ibv_send_wr", field)));
    claims.push(format!("sizeof(struct ibv_grh) == {}", crate::GRH_LEN));
    claims.extend(CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")));
    for (name, arguments, result) in FUNCTIONS {
        let arguments: Vec<_> = arguments.iter().map(|rust| c_type(rust)).collect();
        let ours = format!("{} ({})", c_type(result), arguments.join(", ")).replace("()", "(void)");
        claims.push(format!("__builtin_types_compatible_p(__typeof__({name}), {ours})"));
    }
    if let Err(complaints) = compile(&claims) {
        panic!("{complaints}");
    }
}

#[test]
fn a_wrong_offset_is_noticed() {
    if have_headers() {
        let complaints = compile(&[field_claim("ibv_sge", ("lkey", 8, 4))]).unwrap_err();
        assert!(complaints.contains("lkey"), "{complaints}");
    }
}

/// The library also exports most names as `IBVERBS_1.0`, with other structs behind them.
#[cfg(target_env = "gnu")]
#[test]
fn the_loaded_symbols_are_those_of_version_1_1() {
    let Some(library) = have("libibverbs1", library()) else { return };
    // SAFETY: the library is loaded already, so no initialiser runs.
    let handle = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) };
    assert!(!handle.is_null());
    for (name, address) in library.calls.addresses() {
        let version = match name {
            "ibv_create_comp_channel" | "ibv_destroy_comp_channel" => c"IBVERBS_1.0",
            "ibv_reg_mr_iova2" => c"IBVERBS_1.8",
            "_ibv_query_gid_ex" => c"IBVERBS_1.11",
            _ => c"IBVERBS_1.1",
        };
        let symbol = CString::new(name).unwrap();
        // SAFETY: the handle is open, and both strings end in NUL.
        let versioned = unsafe { libc::dlvsym(handle, symbol.as_ptr(), version.as_ptr()) };
        assert_eq!(address, versioned as usize, "{name}");
    }
}

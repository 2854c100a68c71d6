//! One call of a collective: checking its arguments, and the signature by which ranks see that their calls match.

use std::fmt;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::reduce::{Dtype, Kernel, Op};
use crate::span::Span;

#[derive(Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Kind {
    Barrier,
    Broadcast,
    Reduce,
    AllReduce,
    AllGather,
    Gather,
    Scatter,
    ReduceScatter,
    AllToAll,
    /// A call that has raised for its arguments. It counts as a call, so that ranks which wait for it learn of that.
    Refused,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::AllReduce => "all_reduce",
            Self::AllGather => "all_gather",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Refused => "a call that raised for its arguments",
        }
    }

    fn reduces(self) -> bool {
        matches!(self, Self::Reduce | Self::AllReduce | Self::ReduceScatter)
    }

    /// What the call's argument for its root is named, if it has one.
    fn root_name(self) -> Option<&'static str> {
        match self {
            Self::Broadcast | Self::Scatter => Some("src"),
            Self::Reduce | Self::Gather => Some("dst"),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Signature {
    pub kind: Kind,
    pub op: Op,
    pub dtype: Dtype,
    pub root: u16,
    /// The bytes of one rank's part. For `all_to_all`, whose parts differ, it is 0 unless two ranks disagree on theirs.
    pub len: u64,
}

impl Signature {
    pub const REFUSED: Self = Self { kind: Kind::Refused, op: Op::Sum, dtype: Dtype::Other, root: 0, len: 0 };

    pub fn matches(self, other: Self) -> bool {
        let is_alike = !self.kind.reduces() && self.dtype.is_like(other.dtype);
        self == Self { dtype: if is_alike { self.dtype } else { other.dtype }, ..other }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, op, dtype, root, len } = *self;
        if matches!(kind, Kind::Barrier | Kind::Refused) {
            return f.write_str(kind.name());
        }
        let mut details = vec![match (kind, dtype, len) {
            (Kind::AllToAll, _, 0) => dtype.to_string(),
            (_, Dtype::Other, _) => format!("{len} bytes"),
            _ => format!("{} of {dtype}", len / dtype.size() as u64),
        }];
        details.extend(kind.root_name().map(|name| format!("{name}={root}")));
        details.extend(kind.reduces().then(|| format!("op='{}'", Op::NAMES[op as usize])));
        write!(f, "{}({})", kind.name(), details.join(", "))
    }
}

/// A group numbers its calls from 0.
#[derive(Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Numbered {
    pub number: u64,
    pub signature: Signature,
}

impl Numbered {
    pub fn with_len(self, len: usize) -> Self {
        Self { signature: Signature { len: len as u64, ..self.signature }, ..self }
    }
}

#[derive(Clone, Copy)]
pub struct Buffer {
    pub span: Span,
    pub dtype: Dtype,
    /// The length of its first axis, and the number of its items.
    pub counts: [usize; 2],
}

/// A call that works in place has only `buf`. A rank that does not use a buffer may lack it.
#[derive(Default)]
pub struct Arguments {
    pub out: Option<Buffer>,
    pub buf: Option<Buffer>,
    pub root: i64,
    pub op: Op,
    pub out_splits: Option<Vec<i64>>,
    pub in_splits: Option<Vec<i64>>,
}

pub struct Call {
    pub(crate) signature: Signature,
    pub(crate) out: Span,
    pub(crate) buf: Span,
    pub(crate) kernel: Option<Kernel>,
    /// For `all_to_all`, where each rank's part of `out` and of `buf` ends. Empty for equal parts.
    pub(crate) ends: [Vec<usize>; 2],
}

fn ends(buffer: Buffer, splits: Option<Vec<i64>>, name: &str, size: usize) -> Result<Vec<usize>, String> {
    let [rows, items] = buffer.counts;
    let Some(splits) = splits else {
        let why = || format!("without {name}, {items} items cannot be shared equally among {size} ranks");
        return items.is_multiple_of(size).then(Vec::new).ok_or_else(why);
    };
    let sum = splits.iter().try_fold(0usize, |sum, &split| sum.checked_add(split.try_into().ok()?));
    let Some(sum) = sum.filter(|sum| splits.len() == size && [rows, items].contains(sum)) else {
        return Err(format!(
            "{name} needs {size} counts that add up to the buffer's {rows} rows, not {splits:?}"
        ));
    };
    let unit = buffer.span.len() / sum.max(1);
    Ok(splits.iter().scan(0, |end, &split| Some((*end += split as usize * unit, *end).1)).collect())
}

impl Call {
    /// The error says what is wrong with the arguments.
    #[inline]
    pub fn new(kind: Kind, arguments: Arguments, rank: usize, size: usize) -> Result<Self, String> {
        let Arguments { out, buf, root, op, out_splits, in_splits } = arguments;
        if !(0..size as i64).contains(&root) {
            return Err(format!(
                "{}={root} is no rank of a group of {size}",
                kind.root_name().unwrap_or_default()
            ));
        }
        let is_root = root as usize == rank;
        let given = |buffer: Option<Buffer>, name| buffer.ok_or_else(|| format!("this rank needs `{name}`"));
        let (part, whole) = match kind {
            Kind::Barrier | Kind::Refused => {
                (Buffer { span: Span::EMPTY, dtype: Dtype::Other, counts: [0; 2] }, None)
            }
            Kind::Broadcast | Kind::Reduce | Kind::AllReduce => (given(buf, "buf")?, None),
            Kind::Gather if !is_root => (given(buf, "buf")?, None),
            Kind::Scatter if !is_root => (given(out, "out")?, None),
            Kind::AllGather | Kind::Gather | Kind::AllToAll => (given(buf, "buf")?, Some(given(out, "out")?)),
            Kind::Scatter | Kind::ReduceScatter => (given(out, "out")?, Some(given(buf, "buf")?)),
        };
        let (mut len, dtype, mut ends) = (part.span.len(), part.dtype, <[Vec<usize>; 2]>::default());
        if let Some(whole) = whole {
            if !(whole.dtype == dtype || (!kind.reduces() && whole.dtype.is_like(dtype))) {
                return Err(format!("one buffer holds {dtype}, and the other {}", whole.dtype));
            }
            let is_in_place =
                kind != Kind::AllToAll && part.span.address() == whole.span.block(rank, len).address();
            if part.span.overlaps(whole.span) && !is_in_place {
                return Err("`out` and `buf` overlap".into());
            }
            if kind == Kind::AllToAll {
                ends = [
                    self::ends(whole, out_splits, "out_splits", size)?,
                    self::ends(part, in_splits, "in_splits", size)?,
                ];
                len = 0;
            } else if Some(whole.span.len()) != len.checked_mul(size) {
                let names = if matches!(kind, Kind::AllGather | Kind::Gather) {
                    ["out", "buf"]
                } else {
                    ["buf", "out"]
                };
                let has = whole.span.len();
                return Err(format!(
                    "`{}` has {has} bytes, but needs {size} times the {len} of `{}`",
                    names[0], names[1]
                ));
            }
        }
        let kernel = kind.reduces().then(|| Kernel::new(dtype, op));
        match kernel {
            Some(None) if dtype == Dtype::Other => {
                return Err("only booleans and numbers in native byte order can be reduced".into());
            }
            Some(None) => return Err(format!("op='{}' makes no sense for {dtype}", Op::NAMES[op as usize])),
            _ => {}
        }
        let span = |buffer: Option<Buffer>| buffer.map_or(Span::EMPTY, |buffer| buffer.span);
        let signature = Signature { kind, op, dtype, root: root as u16, len: len as u64 };
        let call = Self { signature, out: span(out.or(buf)), buf: span(buf), kernel: kernel.flatten(), ends };
        if kind == Kind::AllToAll
            && let [coming, going] = call.parts(rank, size)
            && coming.len() != going.len()
        {
            return Err("this rank's own part has different lengths in `out` and `buf`".into());
        }
        Ok(call)
    }

    /// For `all_to_all`: what comes from a rank, and what goes to it.
    #[inline]
    pub(crate) fn parts(&self, rank: usize, size: usize) -> [Span; 2] {
        let part = |span: Span, ends: &[usize]| match ends.get(rank) {
            None => span.block(rank, span.len() / size),
            Some(end) => span.part(0, *end).part(ends[..rank].last().copied().unwrap_or(0), usize::MAX),
        };
        [part(self.out, &self.ends[0]), part(self.buf, &self.ends[1])]
    }
}

//! Chooses an entry of a port's P_Key table. There is no I/O here.

#![forbid(unsafe_code)]

/// Two limited members of a partition cannot talk to each other.
const FULL_MEMBER: u16 = 0x8000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partition {
    pub index: u16,
    /// With the port's membership in its top bit.
    pub pkey: u16,
}

impl Partition {
    /// The first entry of full membership, or else the first of limited membership. `wanted` narrows the
    /// choice to one partition, whatever its top bit. The error lists the keys that there are.
    pub(crate) fn choose(table: impl Iterator<Item = u16>, wanted: Option<u16>) -> Result<Self, String> {
        let (mut limited, mut others) = (None, Vec::new());
        // Reading an entry can take a command to the firmware, so the search stops as early as it can.
        for (pkey, index) in table.zip(0..).filter(|(pkey, _)| pkey & !FULL_MEMBER != 0) {
            if wanted.is_some_and(|wanted| (wanted ^ pkey) & !FULL_MEMBER != 0) {
                others.push(format!("{pkey:#06x}"));
            } else if pkey & FULL_MEMBER != 0 {
                return Ok(Self { index, pkey });
            } else {
                limited.get_or_insert(Self { index, pkey });
            }
        }
        limited.ok_or_else(|| match wanted {
            Some(pkey) if !others.is_empty() => {
                format!("is not in the partition {pkey:#06x} (its keys are: {})", others.join(", "))
            }
            _ => "is in no partition".into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index(table: &[u16], wanted: Option<u16>) -> Result<u16, String> {
        Partition::choose(table.iter().copied(), wanted).map(|partition| partition.index)
    }

    #[test]
    fn full_membership_comes_first_and_empty_entries_never() {
        assert_eq!(index(&[0x7fff, 0x8000, 0x8002, 0x8001], None), Ok(2));
        assert_eq!(index(&[0, 0x7fff, 0x0001], None), Ok(1));
        assert_eq!(index(&[0, 0x8000], None), Err("is in no partition".into()));
    }

    #[test]
    fn a_named_partition_is_found_with_either_membership() {
        assert_eq!(index(&[0xffff, 0x0001, 0x8001], Some(0x0001)), Ok(2));
        assert_eq!(index(&[0xffff, 0x0001], Some(0x8001)), Ok(1));
    }
}

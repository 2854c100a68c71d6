//! What devices, ports and GIDs there are, as plain data.

use std::ffi::{CStr, c_int, c_uint};
use std::fmt;
use std::fs::File;
use std::net::Ipv6Addr;
use std::path::Path;

use crate::error::{check, errno};
use crate::library::{Handle, library};
use crate::sys::*;
use crate::{Choice, Error, ErrorKind, Partition, Result, Wanted, select};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceInfo {
    pub name: String,
    /// Why the device cannot be used. If there is a reason, the other fields are empty.
    pub problem: Option<Error>,
    pub guid: u64,
    pub firmware: String,
    pub limits: DeviceLimits,
    pub ports: Vec<PortInfo>,
}

/// The names are those of `ibv_devinfo -v`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceLimits {
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_cqe: u32,
    pub max_mr: u32,
    pub max_mr_size: u64,
    pub max_ah: u32,
    /// The RDMA reads that a queue pair can serve at once.
    pub max_qp_rd_atom: u32,
    /// The RDMA reads that a queue pair can have under way.
    pub max_qp_init_rd_atom: u32,
    pub local_ca_ack_delay: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortInfo {
    /// Ports count from 1.
    pub number: u8,
    pub state: PortState,
    pub link_layer: LinkLayer,
    pub active_mtu: Mtu,
    pub max_mtu: Mtu,
    /// The most that one RDMA operation can move.
    pub max_msg_sz: u32,
    /// 0 on Ethernet, as is `sm_lid`.
    pub lid: u16,
    pub sm_lid: u16,
    /// Even packets within the subnet need a routing header.
    pub grh_required: bool,
    pub pkey_table_len: u16,
    /// The entries in use, by rising index.
    pub gids: Vec<GidEntry>,
}

impl PortInfo {
    /// Whether packets to and from this GID need a routing header. Without one they can only name the first.
    pub fn needs_grh(&self, gid: &GidEntry) -> bool {
        self.grh_required || gid.index != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub index: u8,
    /// On RoCE an IPv4 address appears as `::ffff:a.b.c.d`.
    pub gid: Ipv6Addr,
    pub kind: GidKind,
    /// The index of the network interface behind it, or 0.
    pub interface: u32,
}

macro_rules! named_enum {
    ($name:ident { $($variant:ident = $text:literal),* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($variant),* }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $text),* })
            }
        }
    };
}

named_enum!(PortState { Down = "down", Init = "initialising", Armed = "armed", Active = "active" });
named_enum!(LinkLayer { InfiniBand = "InfiniBand", Ethernet = "Ethernet" });
named_enum!(GidKind { InfiniBand = "InfiniBand", RoceV1 = "RoCE v1", RoceV2 = "RoCE v2" });

/// One of InfiniBand's five payload sizes, 256 to 4096 bytes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(pub(crate) c_uint);

impl Mtu {
    pub const MAX: Self = Self(IBV_MTU_4096);

    /// `None` unless `bytes` is one of the five.
    pub fn new(bytes: u32) -> Option<Self> {
        (IBV_MTU_256..=IBV_MTU_4096).map(Self).find(|mtu| mtu.bytes() == bytes)
    }

    pub const fn bytes(self) -> u32 {
        128 << self.0
    }
}

impl fmt::Debug for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mtu({})", self.bytes())
    }
}

/// Every device, by name, with those that cannot be used.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let list = DeviceList::get()?;
    Ok(list.entries.iter().map(|(name, _)| list.describe(name)).collect())
}

/// What `select` makes of `devices`, but only the devices that could change the result are opened.
pub fn choose(wanted: &Wanted) -> Result<Choice> {
    let (list, mut found) = (DeviceList::get()?, Vec::new());
    for (name, _) in &list.entries {
        let unopened = || DeviceInfo { name: name.clone(), ..Default::default() };
        found.push(if wanted.allows(name) { list.describe(name) } else { unopened() });
        if select(&found, wanted).is_ok_and(|choice| wanted.is_satisfied_by(&choice)) {
            break;
        }
    }
    select(&found, wanted)
}

pub(crate) struct DeviceList {
    calls: &'static Functions,
    array: *mut *mut ibv_device,
    entries: Vec<(String, *mut ibv_device)>,
}

impl DeviceList {
    pub fn get() -> Result<Self> {
        let calls = &library()?.calls;
        let mut count = 0;
        // SAFETY: `count` can be written.
        let array = unsafe { (calls.ibv_get_device_list)(&mut count) };
        if array.is_null() {
            return Err(match errno() {
                libc::ENOSYS => Error::new(
                    ErrorKind::Unavailable,
                    "the kernel offers no RDMA devices: if there is an adapter, load its driver and ib_uverbs",
                ),
                code => Error::os("list the RDMA devices", code),
            });
        }
        // SAFETY: the array holds `count` devices, each with a name that ends in NUL.
        let entry = |index| unsafe {
            let device = *array.add(index);
            (CStr::from_ptr((calls.ibv_get_device_name)(device)).to_string_lossy().into_owned(), device)
        };
        let mut entries: Vec<_> = (0..count as usize).map(entry).collect();
        entries.sort();
        Ok(Self { calls, array, entries })
    }

    fn describe(&self, name: &str) -> DeviceInfo {
        let found = self.open(name).and_then(|device| device.describe());
        found.unwrap_or_else(|error| DeviceInfo {
            name: name.into(),
            problem: Some(error),
            ..Default::default()
        })
    }

    pub fn open(&self, name: &str) -> Result<OpenDevice> {
        let unavailable = |why| Error::new(ErrorKind::Unavailable, format_args!("{name} {why}"));
        let found = self.entries.iter().find(|entry| entry.0 == name);
        let &(_, device) = found.ok_or_else(|| unavailable("is not an RDMA device of this host"))?;
        // SAFETY: the list keeps its devices alive.
        let ibv_device { transport_type, dev_name, .. } = unsafe { *device };
        if transport_type != IBV_TRANSPORT_IB {
            return Err(unavailable("is neither InfiniBand nor RoCE"));
        }
        let refused = |code| Error::os(format_args!("open {name} under /dev/infiniband"), code);
        // A container lists all of the host's devices, and has the nodes of its own alone. For each of the
        // others libibverbs would wait 5 s, in case udev is about to make the node.
        let node = CStr::from_bytes_until_nul(&dev_name).unwrap_or_default().to_string_lossy();
        let opened = File::options().read(true).write(true).open(Path::new("/dev/infiniband").join(&*node));
        opened.map_err(|error| refused(error.raw_os_error().unwrap_or(libc::EIO)))?;
        let calls = self.calls;
        // SAFETY: as above. An open device outlives the list.
        let handle = unsafe { Handle::new((calls.ibv_open_device)(device), calls.ibv_close_device) }
            .map_err(refused)?;
        Ok(OpenDevice { handle, calls, name: name.into() })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the array came from `ibv_get_device_list`, and is freed once.
        unsafe { (self.calls.ibv_free_device_list)(self.array) }
    }
}

pub(crate) struct OpenDevice {
    pub handle: Handle<ibv_context>,
    pub calls: &'static Functions,
    pub name: String,
}

impl OpenDevice {
    pub fn describe(&self) -> Result<DeviceInfo> {
        let mut attr = ibv_device_attr::default();
        // SAFETY: the device is open, and `attr` can be written.
        let code = unsafe { (self.calls.ibv_query_device)(self.handle.get(), &mut attr) };
        check(code, format_args!("query {}", self.name))?;
        let count = |value: c_int| value.max(0) as u32;
        Ok(DeviceInfo {
            name: self.name.clone(),
            problem: None,
            guid: u64::from_be(attr.node_guid),
            firmware: CStr::from_bytes_until_nul(&attr.fw_ver).unwrap_or_default().to_string_lossy().into(),
            limits: DeviceLimits {
                max_qp: count(attr.max_qp),
                max_qp_wr: count(attr.max_qp_wr),
                max_cqe: count(attr.max_cqe),
                max_mr: count(attr.max_mr),
                max_mr_size: attr.max_mr_size,
                max_ah: count(attr.max_ah),
                max_qp_rd_atom: count(attr.max_qp_rd_atom),
                max_qp_init_rd_atom: count(attr.max_qp_init_rd_atom),
                local_ca_ack_delay: attr.local_ca_ack_delay,
            },
            ports: (1..=attr.phys_port_cnt).map(|number| self.port(number)).collect::<Result<_>>()?,
        })
    }

    pub fn port(&self, number: u8) -> Result<PortInfo> {
        let mut attr = ibv_port_attr::default();
        // SAFETY: the exported function fills an older struct, which is the start of this zeroed one.
        let code = unsafe { (self.calls.ibv_query_port)(self.handle.get(), number, (&raw mut attr).cast()) };
        check(code, format_args!("query {} port {number}", self.name))?;
        let ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET;
        // A port that is down may report no MTU.
        let mtu = |code: c_uint| Mtu(code.clamp(IBV_MTU_256, IBV_MTU_4096));
        // An address handle has eight bits for the index, so later entries are of no use.
        let indices = (0..=u8::MAX).take(attr.gid_tbl_len.max(0) as usize);
        Ok(PortInfo {
            number,
            state: match attr.state {
                IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
                IBV_PORT_ARMED => PortState::Armed,
                IBV_PORT_INIT => PortState::Init,
                _ => PortState::Down,
            },
            link_layer: if ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand },
            active_mtu: mtu(attr.active_mtu),
            max_mtu: mtu(attr.max_mtu),
            max_msg_sz: attr.max_msg_sz,
            lid: if ethernet { 0 } else { attr.lid },
            sm_lid: if ethernet { 0 } else { attr.sm_lid },
            grh_required: ethernet || attr.flags & IBV_QPF_GRH_REQUIRED != 0,
            pkey_table_len: attr.pkey_tbl_len,
            gids: indices.filter_map(|index| self.gid(number, index)).collect(),
        })
    }

    pub fn partition(&self, port: &PortInfo, wanted: Option<u16>) -> Result<Partition> {
        let table = (0..port.pkey_table_len).map(|index| {
            let mut pkey = 0;
            // SAFETY: the device is open, and `pkey` can be written. A failure leaves it 0, an empty entry.
            unsafe { (self.calls.ibv_query_pkey)(self.handle.get(), port.number, index.into(), &mut pkey) };
            u16::from_be(pkey)
        });
        Partition::choose(table, wanted).map_err(|reason| {
            Error::new(ErrorKind::Unavailable, format_args!("{} port {} {reason}", self.name, port.number))
        })
    }

    /// `None` for a gap in the table, or an entry that belongs to another network namespace.
    fn gid(&self, port: u8, index: u8) -> Option<GidEntry> {
        let mut entry = ibv_gid_entry::default();
        let (context, size) = (self.handle.get(), size_of::<ibv_gid_entry>());
        // SAFETY: the device is open, and `entry` has the stated size.
        let code = unsafe {
            (self.calls._ibv_query_gid_ex)(context, port.into(), index.into(), &mut entry, 0, size)
        };
        let kind = match entry.gid_type {
            IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            _ => GidKind::InfiniBand,
        };
        // InfiniBand fills unused entries with the subnet prefix and no GUID.
        let unused =
            entry.gid.0[if kind == GidKind::InfiniBand { 8 } else { 0 }..].iter().all(|&byte| byte == 0);
        (code == 0 && !unused).then(|| GidEntry {
            index,
            gid: entry.gid.0.into(),
            kind,
            interface: entry.ndev_ifindex,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn there_are_five_mtus() {
        let valid: Vec<_> = (0..10_000).filter_map(Mtu::new).map(|mtu| (mtu.0, mtu.bytes())).collect();
        assert_eq!(valid, [(1, 256), (2, 512), (3, 1024), (4, 2048), (5, 4096)]);
    }
}

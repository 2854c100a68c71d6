//! The host's RDMA devices, ports and GIDs, as plain data for `burstwire info` and `burstwire doctor`.

use burstwire_verbs::{DeviceInfo, GidEntry, PortInfo, Wanted, devices, fork_protection, select};
use pyo3::prelude::*;

/// Each of these becomes a `dict`. `_verbs_info.py` has their types.
#[derive(Default, IntoPyObject)]
pub struct Survey {
    library_loaded: bool,
    devices: Vec<Device>,
    chosen: Option<Chosen>,
    /// Why nothing was chosen.
    problem: Option<String>,
}

#[derive(IntoPyObject)]
struct Chosen {
    device: String,
    port: u8,
    gid_index: u8,
}

#[derive(IntoPyObject)]
struct Device {
    name: String,
    problem: Option<String>,
    guid: String,
    firmware: String,
    max_qp: u32,
    max_qp_wr: u32,
    max_cqe: u32,
    max_mr_size: u64,
    ports: Vec<Port>,
}

#[derive(IntoPyObject)]
struct Port {
    number: u8,
    state: String,
    link_layer: String,
    active_mtu: u32,
    max_mtu: u32,
    max_msg_sz: u32,
    lid: u16,
    sm_lid: u16,
    gids: Vec<Gid>,
}

#[derive(IntoPyObject)]
struct Gid {
    index: u8,
    gid: String,
    kind: String,
    interface_index: u32,
}

impl From<&DeviceInfo> for Device {
    fn from(device: &DeviceInfo) -> Self {
        Self {
            name: device.name.clone(),
            problem: device.problem.as_ref().map(ToString::to_string),
            guid: [48, 32, 16, 0].map(|shift| format!("{:04x}", (device.guid >> shift) as u16)).join(":"),
            firmware: device.firmware.clone(),
            max_qp: device.limits.max_qp,
            max_qp_wr: device.limits.max_qp_wr,
            max_cqe: device.limits.max_cqe,
            max_mr_size: device.limits.max_mr_size,
            ports: device.ports.iter().map(Port::from).collect(),
        }
    }
}

impl From<&PortInfo> for Port {
    fn from(port: &PortInfo) -> Self {
        Self {
            number: port.number,
            state: port.state.to_string(),
            link_layer: port.link_layer.to_string(),
            active_mtu: port.active_mtu.bytes(),
            max_mtu: port.max_mtu.bytes(),
            max_msg_sz: port.max_msg_sz,
            lid: port.lid,
            sm_lid: port.sm_lid,
            gids: port.gids.iter().map(Gid::from).collect(),
        }
    }
}

impl From<&GidEntry> for Gid {
    fn from(entry: &GidEntry) -> Self {
        Self {
            index: entry.index,
            gid: entry.gid.to_string(),
            kind: entry.kind.to_string(),
            interface_index: entry.interface,
        }
    }
}

fn fill(survey: &mut Survey, wanted: &Wanted) -> burstwire_verbs::Result<()> {
    fork_protection()?;
    survey.library_loaded = true;
    let found = devices()?;
    survey.devices = found.iter().map(Device::from).collect();
    let choice = select(&found, wanted)?;
    survey.chosen = Some(Chosen { device: choice.device, port: choice.port, gid_index: choice.gid.index });
    Ok(())
}

/// Lists what there is, and chooses among it as an endpoint would. A host without RDMA is no error.
#[pyfunction]
pub fn rdma_survey(
    py: Python<'_>,
    device: Option<String>,
    port: Option<u8>,
    gid_index: Option<u8>,
) -> Survey {
    py.detach(|| {
        let mut survey = Survey::default();
        let outcome = fill(&mut survey, &Wanted { device, port, gid_index, ..Wanted::default() });
        Survey { problem: outcome.err().map(|error| error.to_string()), ..survey }
    })
}

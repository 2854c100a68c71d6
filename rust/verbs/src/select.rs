//! Chooses a device, port and GID from a survey. There is no I/O here.

#![forbid(unsafe_code)]

use std::net::IpAddr;

use crate::{DeviceInfo, Error, ErrorKind, GidEntry, GidKind, LinkLayer, PortInfo, PortState, Result};

/// What is left out is chosen automatically.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    pub device: Option<String>,
    pub port: Option<u8>,
    /// Taken whatever its type and scope.
    pub gid_index: Option<u8>,
    /// A preference only: the GID with this address, or else one of its family.
    pub local_ip: Option<IpAddr>,
    /// It plays no part in the choice of port: `Context::open` looks for it there.
    pub pkey: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub device: String,
    pub port: u8,
    pub gid: GidEntry,
    pub pkey: Option<u16>,
}

impl Wanted {
    pub(crate) fn allows(&self, device: &str) -> bool {
        self.device.as_ref().is_none_or(|name| name == device)
    }

    /// Whether no port of another device could be better.
    pub(crate) fn is_satisfied_by(&self, choice: &Choice) -> bool {
        let has_address = self.local_ip.is_some_and(|ip| !ip.is_unspecified());
        rank(&choice.gid, self) <= if has_address { Rank::LocalIp } else { Rank::InfiniBand }
    }
}

/// Best first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    LocalIp,
    InfiniBand,
    SameFamily,
    OtherFamily,
}

/// Takes the routable RoCE v2 GID that is `local_ip`, else InfiniBand, else another routable RoCE v2 GID
/// (by default IPv4 before IPv6), and among equals the first. The error says why each port was passed over.
pub fn select(devices: &[DeviceInfo], wanted: &Wanted) -> Result<Choice> {
    let mut candidates = Vec::new();
    let mut reasons = Vec::new();
    for device in devices.iter().filter(|device| wanted.allows(&device.name)) {
        let name = &device.name;
        if let Some(problem) = &device.problem {
            reasons.push(problem.to_string());
            continue;
        }
        let ports: Vec<_> =
            device.ports.iter().filter(|port| wanted.port.is_none_or(|n| n == port.number)).collect();
        if ports.is_empty() {
            let numbers = list(device.ports.iter().map(|port| port.number.to_string()));
            reasons.push(format!("{name} has no port {} (it has: {numbers})", wanted.port.unwrap_or(1)));
        }
        for port in ports {
            match best_gid(port, wanted) {
                Ok(gid) => candidates.push(Choice {
                    device: name.clone(),
                    port: port.number,
                    gid,
                    pkey: wanted.pkey,
                }),
                Err(reason) => reasons.push(format!("{name} port {} {reason}", port.number)),
            }
        }
    }
    candidates.into_iter().min_by_key(|choice| rank(&choice.gid, wanted)).ok_or_else(|| {
        let message = match &wanted.device {
            _ if !reasons.is_empty() => format!("no usable RDMA port: {}", reasons.join("; ")),
            Some(name) => {
                let names = list(devices.iter().map(|device| device.name.clone()));
                format!("no RDMA device is named {name:?} (there are: {names})")
            }
            None => {
                "no RDMA device was found: if there is an adapter, install its libibverbs provider".into()
            }
        };
        Error::new(ErrorKind::Unavailable, message)
    })
}

fn best_gid(port: &PortInfo, wanted: &Wanted) -> std::result::Result<GidEntry, String> {
    match port.state {
        PortState::Active => {}
        PortState::Down => return Err("is down".into()),
        state => return Err(format!("is {state}, not active: is a subnet manager running?")),
    }
    let mut gids = port.gids.iter().copied();
    let found = match (wanted.gid_index, port.link_layer) {
        (Some(index), _) => gids.find(|entry| entry.index == index),
        (None, LinkLayer::InfiniBand) => gids.next(),
        (None, LinkLayer::Ethernet) => gids.filter(is_routable).min_by_key(|entry| rank(entry, wanted)),
    };
    found.ok_or_else(|| {
        let describe =
            |entry: &GidEntry| format!("{} = {} {}", entry.index, entry.kind, entry.gid.to_canonical());
        let table = list(port.gids.iter().map(describe));
        match (wanted.gid_index, port.link_layer) {
            (Some(index), _) => format!("has no GID at index {index} (it has: {table})"),
            (None, LinkLayer::InfiniBand) => "has no GID".into(),
            (None, LinkLayer::Ethernet) => format!(
                "has no routable RoCE v2 GID (it has: {table}): give its interface an IP address, \
                 or choose a GID by index"
            ),
        }
    })
}

fn is_routable(entry: &GidEntry) -> bool {
    let address = entry.gid.to_canonical();
    let link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    entry.kind == GidKind::RoceV2 && !(link_local || address.is_loopback() || address.is_unspecified())
}

fn rank(entry: &GidEntry, wanted: &Wanted) -> Rank {
    let address = entry.gid.to_canonical();
    let local_ip = wanted.local_ip.map(|ip| ip.to_canonical());
    if entry.kind == GidKind::InfiniBand {
        Rank::InfiniBand
    } else if Some(address) == local_ip {
        Rank::LocalIp
    } else if address.is_ipv4() == local_ip.is_none_or(|ip| ip.is_ipv4() || ip.is_unspecified()) {
        // A wildcard says nothing of the family: `::` takes both.
        Rank::SameFamily
    } else {
        Rank::OtherFamily
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.reduce(|text, item| format!("{text}, {item}")).unwrap_or_else(|| "none".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GidKind::{InfiniBand, RoceV1, RoceV2};
    use crate::Mtu;

    fn port(number: u8, table: &[(u8, GidKind, &str)]) -> PortInfo {
        let native = table.iter().any(|entry| entry.1 == InfiniBand);
        let entry = |&(index, kind, gid): &(u8, GidKind, &str)| GidEntry {
            index,
            gid: gid.parse().unwrap(),
            kind,
            interface: 0,
        };
        PortInfo {
            number,
            state: PortState::Active,
            link_layer: if native { LinkLayer::InfiniBand } else { LinkLayer::Ethernet },
            active_mtu: Mtu::MAX,
            max_mtu: Mtu::MAX,
            max_msg_sz: 1 << 30,
            lid: native.into(),
            sm_lid: native.into(),
            grh_required: !native,
            pkey_table_len: 1,
            gids: table.iter().map(entry).collect(),
        }
    }

    fn device(name: &str, ports: &[PortInfo]) -> DeviceInfo {
        DeviceInfo { name: name.into(), ports: ports.into(), ..Default::default() }
    }

    fn roce(table: &[(u8, GidKind, &str)]) -> DeviceInfo {
        device("roce0", &[port(1, table)])
    }

    /// Each address twice, link-local first, with gaps where addresses were removed.
    fn usual() -> DeviceInfo {
        roce(&[
            (0, RoceV1, "fe80::1"),
            (1, RoceV2, "fe80::1"),
            (4, RoceV1, "fd00::1"),
            (5, RoceV2, "fd00::1"),
            (8, RoceV1, "::ffff:10.0.0.1"),
            (9, RoceV2, "::ffff:10.0.0.1"),
            (200, RoceV2, "::ffff:10.0.1.1"),
        ])
    }

    fn native() -> DeviceInfo {
        device("ib0", &[port(1, &[(0, InfiniBand, "fe80::2"), (1, InfiniBand, "fe80::3")])])
    }

    fn near(ip: &str) -> Wanted {
        Wanted { local_ip: Some(ip.parse().unwrap()), ..Default::default() }
    }

    fn chosen(devices: &[DeviceInfo], wanted: &Wanted) -> String {
        let choice = select(devices, wanted).unwrap();
        format!("{}:{}:{}", choice.device, choice.port, choice.gid.index)
    }

    fn refusal(devices: &[DeviceInfo], wanted: &Wanted) -> String {
        let error = select(devices, wanted).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        error.to_string()
    }

    #[test]
    fn skips_gaps_link_local_entries_and_roce_v1() {
        assert_eq!(chosen(&[usual()], &Wanted::default()), "roce0:1:9");
    }

    #[test]
    fn takes_ipv6_when_no_ipv4_entry_is_routable() {
        let table = [(0, RoceV2, "fe80::1"), (1, RoceV2, "::ffff:169.254.0.9"), (3, RoceV2, "fd00::1")];
        assert_eq!(chosen(&[roce(&table)], &Wanted::default()), "roce0:1:3");
        assert_eq!(chosen(&[roce(&table)], &near("10.0.0.1")), "roce0:1:3");
    }

    #[test]
    fn prefers_the_local_address_and_then_its_family() {
        let cases = [
            ("10.0.1.1", 200),
            ("::ffff:10.0.1.1", 200),
            ("fd00::1", 5),
            ("fd00::7", 5),
            ("fe80::1", 5),
            ("10.9.9.9", 9),
            ("0.0.0.0", 9),
            ("::", 9),
        ];
        for (ip, index) in cases {
            assert_eq!(chosen(&[usual()], &near(ip)), format!("roce0:1:{index}"), "{ip}");
        }
    }

    #[test]
    fn prefers_infiniband_to_all_but_the_local_address() {
        assert_eq!(chosen(&[usual(), native()], &Wanted::default()), "ib0:1:0");
        assert_eq!(chosen(&[usual(), native()], &near("10.9.9.9")), "ib0:1:0");
        assert_eq!(chosen(&[native(), usual()], &near("10.0.0.1")), "roce0:1:9");
    }

    #[test]
    fn obeys_a_name_a_port_and_an_index() {
        let dual = device("dual", &[1, 2].map(|number| port(number, &[(3, RoceV2, "fd00::1")])));
        let devices = [dual, native(), usual()];
        let named = |name: &str| Wanted { device: Some(name.into()), ..Default::default() };
        assert_eq!(chosen(&devices, &named("dual")), "dual:1:3");
        assert_eq!(chosen(&devices, &Wanted { port: Some(2), ..Default::default() }), "dual:2:3");
        assert_eq!(chosen(&devices, &Wanted { gid_index: Some(0), ..named("roce0") }), "roce0:1:0");
        assert_eq!(chosen(&devices, &Wanted { gid_index: Some(1), ..named("ib0") }), "ib0:1:1");
    }

    #[test]
    fn says_why_each_port_was_passed_over() {
        let in_state = |number, state| PortInfo { number, state, ..native().ports.remove(0) };
        let mut devices = vec![
            DeviceInfo { problem: Some(Error::os("open locked", libc::EACCES)), ..device("locked", &[]) },
            device("ib0", &[in_state(1, PortState::Down), in_state(2, PortState::Init)]),
            roce(&[(0, RoceV2, "fe80::1"), (2, RoceV1, "::ffff:10.0.0.1")]),
        ];
        assert_eq!(
            refusal(&devices, &Wanted::default()),
            "no usable RDMA port: cannot open locked: Permission denied (os error 13); ib0 port 1 is down; \
             ib0 port 2 is initialising, not active: is a subnet manager running?; roce0 port 1 has no \
             routable RoCE v2 GID (it has: 0 = RoCE v2 fe80::1, 2 = RoCE v1 10.0.0.1): give its interface \
             an IP address, or choose a GID by index"
        );
        devices.push(usual());
        assert_eq!(chosen(&devices, &Wanted::default()), "roce0:1:9");
    }

    #[test]
    fn says_what_there_is_instead_of_what_was_named() {
        assert!(refusal(&[], &Wanted::default()).starts_with("no RDMA device was found"));
        let cases = [
            (Some("mlx5_0"), None, None, "no RDMA device is named \"mlx5_0\" (there are: ib0, roce0)"),
            (Some("ib0"), Some(2), None, "ib0 has no port 2 (it has: 1)"),
            (Some("roce0"), None, Some(2), "roce0 port 1 has no GID at index 2 (it has: 0 = RoCE v1"),
        ];
        for (name, port, gid_index, expected) in cases {
            let wanted = Wanted { device: name.map(Into::into), port, gid_index, ..Default::default() };
            let message = refusal(&[native(), usual()], &wanted);
            assert!(message.contains(expected), "{message}");
        }
    }
}

//! Where a packet goes, and where one came from.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use crate::error::ensure;
use crate::library::Handle;
use crate::sys::*;
use crate::{Error, GidEntry, LinkLayer, PortInfo, ProtectionDomain, Result};

/// The room for the routing header at the start of every UD receive buffer, whether or not one came.
pub const GRH_LEN: usize = 40;

/// On RoCE the LID is 0. Within an InfiniBand subnet the GID may be `::`, for unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortAddress {
    pub gid: Ipv6Addr,
    pub lid: u16,
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.gid.is_unspecified(), self.lid) {
            (true, lid) => write!(f, "LID {lid}"),
            (false, 0) => write!(f, "{}", self.gid.to_canonical()),
            (false, lid) => write!(f, "{} (LID {lid})", self.gid),
        }
    }
}

impl PortAddress {
    /// The sender of a datagram. Without `IBV_WC_GRH`, the header's bytes are stale.
    #[inline]
    pub(crate) fn of_sender(link: LinkLayer, completion: &ibv_wc, header: &[u8; GRH_LEN]) -> Self {
        let ethernet = link == LinkLayer::Ethernet;
        let gid = if completion.wc_flags & IBV_WC_GRH == 0 {
            Ipv6Addr::UNSPECIFIED
        } else if ethernet && ends_in_ipv4_header(header) {
            Ipv4Addr::new(header[32], header[33], header[34], header[35]).to_ipv6_mapped()
        } else {
            std::array::from_fn::<u8, 16, _>(|index| header[8 + index]).into()
        };
        Self { gid, lid: if ethernet { 0 } else { completion.slid } }
    }
}

/// RoCE v2 over IPv4 puts its header in the last 20 bytes and leaves the first 20 undefined, so they may
/// look like IPv6. Then only the checksum tells.
fn ends_in_ipv4_header(header: &[u8; GRH_LEN]) -> bool {
    let words = header[20..].chunks_exact(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]])));
    header[0] >> 4 != 6 || (header[20] == 0x45 && words.sum::<u32>().is_multiple_of(0xffff))
}

/// A port, and how to get there. On InfiniBand a path record supplies the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub to: PortAddress,
    pub service_level: u8,
    /// The peer or the path needs a routing header, even if our own port does not.
    pub needs_grh: bool,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
    /// A path record's rate code, or 0 for the port's full rate.
    pub static_rate: u8,
}

impl Route {
    pub fn new(to: PortAddress) -> Self {
        Self {
            to,
            service_level: 0,
            needs_grh: false,
            hop_limit: 64,
            traffic_class: 0,
            flow_label: 0,
            static_rate: 0,
        }
    }

    pub(crate) fn attributes(&self, port: &PortInfo, source: &GidEntry) -> Result<ibv_ah_attr> {
        let Self { to, service_level, flow_label, .. } = *self;
        ensure!(service_level < 16, "the service level must be 0 to 15, not {service_level}");
        ensure!(flow_label < 1 << 20, "the flow label must fit 20 bits, and {flow_label:#x} does not");
        let known = !to.gid.is_unspecified();
        let ethernet = port.link_layer == LinkLayer::Ethernet;
        if ethernet {
            let (ours, theirs) = (source.gid.to_canonical(), to.gid.to_canonical());
            ensure!(
                !known || ours.is_ipv4() == theirs.is_ipv4(),
                "cannot reach {theirs} from {ours}: both ends need GIDs of one IP version"
            );
        } else {
            ensure!(
                (1..0xc000).contains(&to.lid),
                "cannot reach {to}: InfiniBand needs a LID from 1 to 49151"
            );
        }
        ensure!(known || !port.grh_required, "cannot reach {to}: this port needs the peer's GID");
        // A header is not sent just in case: an RC queue pair without one drops the packets of a peer with one.
        let other_subnet = to.gid.octets()[..8] != source.gid.octets()[..8];
        let global = known && (self.needs_grh || other_subnet || port.needs_grh(source));
        let grh = ibv_global_route {
            dgid: ibv_gid(to.gid.octets()),
            flow_label,
            sgid_index: source.index,
            hop_limit: self.hop_limit,
            traffic_class: self.traffic_class,
        };
        Ok(ibv_ah_attr {
            grh: if global { grh } else { ibv_global_route::default() },
            dlid: if ethernet { 0 } else { to.lid },
            sl: service_level,
            src_path_bits: 0,
            static_rate: self.static_rate,
            is_global: global.into(),
            port_num: port.number,
        })
    }
}

/// Clones share the handle. A queue pair holds on to those that its sends may still need.
#[derive(Clone)]
pub struct AddressHandle(Arc<(Handle<ibv_ah>, ProtectionDomain)>);

impl AddressHandle {
    /// On RoCE this resolves the neighbour, which blocks for a second or more if it is silent: make one
    /// per peer, away from the data path, and keep it.
    pub fn new(domain: &ProtectionDomain, route: &Route) -> Result<Self> {
        let context = domain.context();
        let calls = context.calls();
        let mut attributes = route.attributes(context.port(), &context.gid())?;
        // SAFETY: the domain is live, and stays so until after the handle is dropped.
        let handle = unsafe {
            Handle::new((calls.ibv_create_ah)(domain.raw(), &mut attributes), calls.ibv_destroy_ah)
        }
        .map_err(|code| Error::os(format_args!("reach {} from {}", route.to, context.name()), code))?;
        Ok(Self(Arc::new((handle, domain.clone()))))
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut ibv_ah {
        self.0.0.get()
    }

    #[inline]
    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.0.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LinkLayer::{Ethernet, InfiniBand};
    use crate::{GidKind, Mtu, PortState};

    /// From 192.168.0.1 to 192.168.0.199.
    const IPV4: [u8; 20] =
        [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0xb8, 0x61, 192, 168, 0, 1, 192, 168, 0, 199];

    fn address(gid: &str, lid: u16) -> PortAddress {
        PortAddress { gid: gid.parse().unwrap(), lid }
    }

    fn header_from(gid: &str) -> [u8; GRH_LEN] {
        let mut header = [0x60; GRH_LEN];
        header[8..24].copy_from_slice(&address(gid, 0).gid.octets());
        header
    }

    fn sender(link: LinkLayer, wc_flags: u32, header: &[u8; GRH_LEN]) -> PortAddress {
        PortAddress::of_sender(link, &ibv_wc { wc_flags, slid: 9, ..Default::default() }, header)
    }

    #[test]
    fn an_ipv4_sender_is_found_whatever_comes_before_its_header() {
        for stale in 0..=255 {
            let mut header = [stale; GRH_LEN];
            header[20..].copy_from_slice(&IPV4);
            assert_eq!(sender(Ethernet, IBV_WC_GRH, &header), address("::ffff:192.168.0.1", 0));
        }
    }

    #[test]
    fn an_ipv6_sender_is_found_even_if_it_resembles_an_ipv4_header() {
        for gid in ["fd00::1", "fd00::4500:1"] {
            assert_eq!(sender(Ethernet, IBV_WC_GRH, &header_from(gid)), address(gid, 0));
        }
    }

    #[test]
    fn an_infiniband_sender_has_a_gid_only_if_a_header_came() {
        assert_eq!(sender(InfiniBand, 0, &header_from("fe80::7")), address("::", 9));
        assert_eq!(sender(InfiniBand, IBV_WC_GRH, &header_from("fe80::7")), address("fe80::7", 9));
    }

    fn attributes(link_layer: LinkLayer, grh_required: bool, route: Route) -> Result<ibv_ah_attr> {
        let (index, gid, kind) = match link_layer {
            Ethernet => (3, "::ffff:10.0.0.1", GidKind::RoceV2),
            InfiniBand => (0, "fe80::1", GidKind::InfiniBand),
        };
        let port = PortInfo {
            number: 2,
            state: PortState::Active,
            link_layer,
            active_mtu: Mtu::MAX,
            max_mtu: Mtu::MAX,
            max_msg_sz: 1 << 30,
            lid: 1,
            sm_lid: 1,
            grh_required,
            pkey_table_len: 1,
            gids: vec![GidEntry { index, gid: gid.parse().unwrap(), kind, interface: 0 }],
        };
        route.attributes(&port, &port.gids[0])
    }

    #[test]
    fn roce_is_always_global() {
        let to = address("::ffff:10.0.0.2", 0);
        let ibv_ah_attr { grh, is_global, port_num, .. } =
            attributes(Ethernet, true, Route::new(to)).unwrap();
        assert_eq!((is_global, port_num, grh.sgid_index, grh.hop_limit, grh.traffic_class), (1, 2, 3, 64, 0));
        assert_eq!(grh.dgid.0, to.gid.octets());
    }

    #[test]
    fn infiniband_is_global_only_across_subnets_or_on_demand() {
        for (gid, required, global) in
            [("::", false, 0), ("fe80::2", false, 0), ("fec0::2", false, 1), ("fe80::2", true, 1)]
        {
            let route = Route { service_level: 5, static_rate: 3, ..Route::new(address(gid, 7)) };
            let found = attributes(InfiniBand, required, route).unwrap();
            assert_eq!(
                (found.is_global, found.dlid, found.sl, found.static_rate),
                (global, 7, 5, 3),
                "{gid}"
            );
        }
    }

    #[test]
    fn an_impossible_route_is_refused_with_its_reason() {
        let to = |gid, lid| Route::new(address(gid, lid));
        let cases = [
            (Ethernet, to("fd00::2", 0), "cannot reach fd00::2 from 10.0.0.1"),
            (Ethernet, to("::", 7), "needs the peer's GID"),
            (InfiniBand, to("fe80::2", 0), "needs a LID"),
            (InfiniBand, to("fe80::2", 0xc000), "needs a LID"),
            (InfiniBand, Route { service_level: 16, ..to("::", 7) }, "not 16"),
            (InfiniBand, Route { flow_label: 1 << 20, ..to("::", 7) }, "20 bits"),
        ];
        for (link, route, expected) in cases {
            let message = attributes(link, link == Ethernet, route).err().unwrap().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}

//! Which algorithm each call takes. Ranks on one host use their board, and hosts use the mesh's links.

mod host;
mod network;

use burstwire_core::sys::lock;
use burstwire_core::transport::shm::board::{Board, Seat};

use self::host::Host;
use self::network::Network;
use crate::fault::Cause;
use crate::reduce::Kernel;
use crate::span::{Scratch, VAST};
use crate::turn::{Pause, Turn};
use crate::{Call, Dtype, Kind, Op, Span};

type Done = Result<(), Cause>;

/// More ranks than this on one host count as several hosts, since each has a share of every slot.
const MOST_LOCAL: usize = 512;
/// A reduction to one rank goes in pieces of this size, which bounds the memory that the others need.
const REDUCE_PIECE: usize = 4 << 20;

/// Where a group's ranks are.
pub struct Hosts {
    /// The lowest rank of each host, in rising order.
    leaders: Vec<u16>,
    /// For each rank, the place of its host among those.
    host_of: Vec<u16>,
    /// The ranks of this host, in rising order, and this rank's place among them.
    pub local: Vec<u16>,
    seat: usize,
}

impl Hosts {
    pub fn new(hosts: impl Iterator<Item = u16>, rank: usize) -> Self {
        let (mut leaders, mut host_of, mut known) =
            (Vec::new(), Vec::new(), std::collections::HashMap::new());
        for (rank, host) in hosts.enumerate() {
            let (place, count) = known.entry(host).or_insert((0, 0));
            if *count % MOST_LOCAL == 0 {
                *place = leaders.len() as u16;
                leaders.push(rank as u16);
            }
            *count += 1;
            host_of.push(*place);
        }
        let local: Vec<_> =
            (0..host_of.len() as u16).filter(|&other| host_of[other as usize] == host_of[rank]).collect();
        Self { leaders, host_of, seat: local.partition_point(|&other| (other as usize) < rank), local }
    }

    pub fn count(&self) -> usize {
        self.leaders.len()
    }
}

/// What passes from each call of a group to the next.
#[derive(Default)]
pub struct Workspace {
    seat: Option<Seat>,
    sources: Vec<usize>,
}

/// How the sources of a reduction are combined.
#[derive(Clone, Copy)]
struct Reduction {
    kernel: Kernel,
    divisor: u32,
}

impl Reduction {
    #[inline]
    fn of(call: &Call, size: usize) -> Option<Self> {
        Some(Self {
            kernel: call.kernel?,
            divisor: if call.signature.op == Op::Avg { size as u32 } else { 1 },
        })
    }

    /// For a reduction in stages: what the first does, and what the last does. An average of 16-bit floats divides
    /// first, since the sums between the stages could overflow.
    fn stages(self, dtype: Dtype) -> [Self; 2] {
        let plain = Self { divisor: 1, ..self };
        if matches!(dtype, Dtype::Float16 | Dtype::Bfloat16) { [self, plain] } else { [plain, self] }
    }

    /// The stage of a single source.
    fn copy(self, out: Span, buf: Span) {
        if self.divisor == 1 { out.fill(buf, false) } else { self.kernel.combine(out, [buf], self.divisor) }
    }
}

/// A copy within this rank, which can be interrupted.
async fn copy(turn: &Turn<'_>, out: Span, buf: Span) {
    for (index, (to, from)) in out.blocks(VAST).zip(buf.blocks(VAST)).enumerate() {
        if index > 0 {
            turn.pause(Pause::Moved).await;
        }
        to.fill(from, out.len() >= VAST);
    }
}

#[inline]
pub async fn run(turn: &Turn<'_>, call: &Call, workspace: &mut Workspace) -> Done {
    let hosts = &turn.group.hosts;
    if hosts.local.len() > 1 && workspace.seat.is_none() {
        workspace.seat = Some(Box::pin(share_board(turn)).await?);
    }
    let Workspace { seat, sources } = workspace;
    match seat.as_mut().map(|seat| Host::new(turn, seat, sources)) {
        Some(mut host) if hosts.count() == 1 => host.run(call).await,
        host => Box::pin(between_hosts(turn, call, host)).await,
    }
}

/// The host's first rank makes the board, once the others expect it.
async fn share_board(turn: &Turn<'_>) -> Result<Seat, Cause> {
    let (group, hosts) = (turn.group, &turn.group.hosts);
    let (local, mesh) = (Network::new(turn, &hosts.local, hosts.seat), &group.mesh);
    let failed = |error| Cause::Failed(format!("memory could not be shared: {error}"));
    if hosts.seat > 0 {
        mesh.with_pigeonhole(|pigeonhole| pigeonhole.expect(group.context)).map_err(failed)?;
    }
    local.all_reduce(Span::EMPTY, None).await?;
    let others =
        (1..hosts.local.len()).map(|member| mesh.places[turn.id_on_board(member) as usize].pigeonhole);
    let made = (hosts.seat == 0).then(|| Board::hand_out(&others.collect::<Vec<_>>(), group.context));
    let made = made.transpose().map_err(failed)?;
    local.broadcast(Span::EMPTY, 0).await;
    let take = || mesh.with_pigeonhole(|pigeonhole| pigeonhole.take(group.context, hosts.local.len()))?;
    let board = made.map_or_else(take, Ok).map_err(failed)?;
    *lock(&group.board) = Some(board.clone());
    Ok(Seat::new(board, hosts.seat))
}

/// `host` is `None` for a rank that is alone on its host.
async fn between_hosts(turn: &Turn<'_>, call: &Call, mut host: Option<Host<'_>>) -> Done {
    let (Call { out, buf, signature, .. }, hosts, rank) = (call, &turn.group.hosts, turn.group.rank);
    let (size, root, here) = (hosts.host_of.len(), signature.root as usize, hosts.host_of[rank] as usize);
    let stages = Reduction::of(call, size).map(|reduction| reduction.stages(signature.dtype));
    // The root leads its own host.
    let (mut leaders, root_host) = (hosts.leaders.clone(), hosts.host_of[root] as usize);
    leaders[root_host] = root as u16;
    let leader = hosts.local.partition_point(|&other| other < leaders[here]);
    let network = (leader == hosts.seat).then(|| Network::new(turn, &leaders, here));
    let all: Vec<_> = (0..size as u16).collect();
    let everybody = Network::new(turn, &all, rank);
    match (signature.kind, stages) {
        (Kind::Broadcast, _) => {
            if let Some(network) = &network {
                network.broadcast(*buf, root_host).await;
            }
        }
        (Kind::Barrier, _) => {
            if let Some(host) = &mut host {
                host.barrier().await?;
            }
            if let Some(network) = &network {
                network.all_reduce(Span::EMPTY, None).await?;
            }
        }
        (Kind::AllReduce, Some([first, last])) => {
            match &mut host {
                Some(host) => host.reduce(*buf, *buf, Some(leader), first).await?,
                None => first.copy(*buf, *buf),
            }
            if let Some(network) = &network {
                network.all_reduce(*buf, Some(last)).await?;
            }
        }
        (Kind::Reduce, Some([first, last])) => {
            let scratch = Scratch::new(if network.is_some() && rank != root {
                buf.len().min(REDUCE_PIECE)
            } else {
                0
            })?;
            for piece in buf.blocks(REDUCE_PIECE) {
                let partial = if rank == root { piece } else { scratch.span.part(0, piece.len()) };
                match &mut host {
                    Some(host) => host.reduce(partial, piece, Some(leader), first).await?,
                    None => first.copy(partial, piece),
                }
                if let Some(network) = &network {
                    network.reduce(partial, root_host, last).await?;
                }
            }
            return Ok(());
        }
        (Kind::ReduceScatter, Some(stages)) => return everybody.reduce_scatter(*out, *buf, stages).await,
        (Kind::AllGather, _) => everybody.all_gather(*out, *buf).await,
        (Kind::Gather, _) => everybody.gather(*out, *buf, root).await,
        (Kind::Scatter, _) => everybody.scatter(*out, *buf, root).await,
        (Kind::AllToAll, _) => everybody.all_to_all(call).await,
        (Kind::Refused | Kind::Reduce | Kind::AllReduce | Kind::ReduceScatter, _) => {
            unreachable!("no such call is made")
        }
    }
    match (&mut host, signature.kind) {
        (Some(host), Kind::Broadcast | Kind::Barrier | Kind::AllReduce) => host.broadcast(*buf, leader).await,
        _ => Ok(()),
    }
}

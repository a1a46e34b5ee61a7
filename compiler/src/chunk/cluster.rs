//! Partitions pages among chunks, so that a frame's caller is likely to be in the same chunk.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use petgraph::graph::{NodeIndex, UnGraph};
use petgraph::visit::EdgeRef;

/// Nodes are pages. An edge's weight is how likely a walk is to cross it.
type CallGraph = UnGraph<(), u64>;

/// The total weight of all the calls into one page.
const CERTAIN: u64 = 1 << 20;

/// Returns each chunk's pages, sorted. `calls` has the callee's page and the caller's page for each
/// call.
pub(super) fn cluster(costs: &[usize], calls: Vec<(u32, u32)>, budget: usize) -> Vec<Vec<usize>> {
    let graph = call_graph(costs.len(), calls);
    let mut taken = vec![false; costs.len()];
    let mut lowest = 0;
    let mut chunks = Vec::new();
    while lowest < costs.len() {
        // Add the page with the heaviest edges into the chunk, or else the lowest unassigned page.
        let (mut pages, mut spent) = (Vec::new(), 0);
        let mut ties = vec![0; costs.len()];
        let mut candidates = BinaryHeap::new();
        while lowest < costs.len() {
            let page = candidates.pop().map_or(lowest, |(_, Reverse(page))| page);
            if taken[page] {
                continue;
            }
            spent += costs[page];
            if spent > budget && !pages.is_empty() {
                break;
            }
            taken[page] = true;
            pages.push(page);
            lowest += taken[lowest..].iter().take_while(|&&taken| taken).count();
            for edge in graph.edges(NodeIndex::new(page)) {
                let other = edge.target().index();
                if !taken[other] {
                    ties[other] += edge.weight();
                    candidates.push((ties[other], Reverse(other)));
                }
            }
        }
        pages.sort_unstable();
        chunks.push(pages);
    }
    chunks
}

/// Builds the graph. A walk goes from callee to caller, so each page's callers share one unit of
/// weight. That also keeps a page that everything calls from pulling everything into its chunk.
fn call_graph(pages: usize, mut calls: Vec<(u32, u32)>) -> CallGraph {
    let mut graph = CallGraph::default();
    for _ in 0..pages {
        graph.add_node(());
    }
    calls.retain(|(callee, caller)| callee != caller);
    calls.sort_unstable();
    for into_page in calls.chunk_by(|a, b| a.0 == b.0) {
        for same in into_page.chunk_by(|a, b| a == b) {
            let (callee, caller) = same[0];
            let weight = CERTAIN * same.len() as u64 / into_page.len() as u64;
            graph.add_edge(callee.into(), caller.into(), weight);
        }
    }
    graph
}

#[cfg(test)]
mod tests {
    use super::cluster;

    #[test]
    fn callers_join_their_callees() {
        let calls = vec![(3, 0), (5, 3), (4, 1), (2, 4), (5, 1), (5, 3)];
        assert_eq!(cluster(&[1; 6], calls, 3), [[0, 3, 5], [1, 2, 4]]);
    }

    #[test]
    fn without_calls_pages_go_in_order() {
        assert_eq!(cluster(&[2, 1, 9, 1], Vec::new(), 3), [vec![0, 1], vec![2], vec![3]]);
    }
}

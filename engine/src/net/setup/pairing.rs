//! Which local port talks to which remote port, and which cores are joined. These are pure
//! functions of facts that both engines hold, so both reach the same answers.

use std::cmp::Reverse;

/// One thing at each end of a connection. The first is that of the engine with the lower id.
pub(super) type Pair = [usize; 2];

/// The cores that get a path: as few paths as give every core at both ends one.
pub(super) fn core_pairs(cores: [usize; 2]) -> Vec<Pair> {
    (0..cores[0].max(cores[1]))
        .map(|path| cores.map(|count| path % count))
        .collect()
}

/// Orders every pair of ports by how likely it is to work, given their GIDs: ports of one subnet
/// first, then ports at the same place in their hosts' lists.
pub(super) fn likeliest_first(gids: [&[u128]; 2]) -> Vec<Pair> {
    // The last byte tells the hosts of a subnet apart, and so says nothing of the fabric.
    let shared_bytes = |[a, b]: Pair| ((gids[0][a] ^ gids[1][b]) | 0xff).leading_zeros() / 8;
    let mut pairs: Vec<Pair> = (0..gids[0].len())
        .flat_map(|a| (0..gids[1].len()).map(move |b| [a, b]))
        .collect();
    pairs.sort_by_key(|&[a, b]| (Reverse(shared_bytes([a, b])), a.abs_diff(b)));
    pairs
}

/// Whether one of `rails` uses the port that `pair` has at `end`.
fn in_use(rails: &[Pair], pair: Pair, end: usize) -> bool {
    rails.iter().any(|rail| rail[end] == pair[end])
}

/// How many ports `rails` use, at both ends together.
pub(super) fn ports_in_use(rails: &[Pair]) -> usize {
    let is_first_use = |index: usize, end| !in_use(&rails[..index], rails[index], end);
    let at = |end| {
        (0..rails.len())
            .filter(|&index| is_first_use(index, end))
            .count()
    };
    at(0) + at(1)
}

/// Whether `pair` would bring a port into use that none of `rails` has.
pub(super) fn adds_a_port(rails: &[Pair], pair: Pair) -> bool {
    !in_use(rails, pair, 0) || !in_use(rails, pair, 1)
}

/// Picks pairs so that every port among them is used, and is shared only if need be.
pub(super) fn cover(pairs: &[Pair]) -> Vec<Pair> {
    let mut rails = Vec::new();
    for &pair in pairs {
        if !in_use(&rails, pair, 0) && !in_use(&rails, pair, 1) {
            rails.push(pair);
        }
    }
    loop {
        let load = |pair: &&Pair| {
            let shares = |rail: &&Pair| rail[0] == pair[0] || rail[1] == pair[1];
            rails.iter().filter(shares).count()
        };
        let useful = pairs.iter().filter(|&&pair| adds_a_port(&rails, pair));
        match useful.min_by_key(load) {
            Some(&pair) => rails.push(pair),
            None => return rails,
        }
    }
}

/// Finds the rails among `candidates`. `probe` returns those of its pairs that work; it is given
/// the likeliest cover first, and then, only if ports are left over, all pairs that could add one.
pub(super) fn find_rails<E>(
    candidates: &[Pair],
    mut probe: impl FnMut(&[Pair]) -> Result<Vec<Pair>, E>,
) -> Result<Vec<Pair>, E> {
    let guesses = cover(candidates);
    let mut proven = probe(&guesses)?;
    let mut others = candidates.to_vec();
    others.retain(|pair| !guesses.contains(pair) && adds_a_port(&proven, *pair));
    if !others.is_empty() {
        proven.extend(probe(&others)?);
    }
    Ok(cover(&proven))
}

/// The rail for the messages of path number `path`: the nearest, with paths taking turns on a tie.
pub(super) fn nearest(rails: &[Pair], path: usize, distance: impl Fn(Pair) -> u32) -> Pair {
    let least = rails.iter().map(|&rail| distance(rail)).min();
    let tied = rails.iter().filter(|&&rail| Some(distance(rail)) == least);
    *tied.cycle().nth(path).expect("there is a rail")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rails found between hosts with so many ports, and how many pairs were probed.
    fn rails(ports: [usize; 2], reaches: impl Fn(Pair) -> bool) -> (Vec<Pair>, usize) {
        let candidates = likeliest_first([&vec![1; ports[0]], &vec![2; ports[1]]]);
        let mut probes = 0;
        let found = find_rails(&candidates, |pairs| {
            probes += pairs.len();
            Ok::<_, ()>(pairs.iter().copied().filter(|&p| reaches(p)).collect())
        });
        let mut found = found.unwrap();
        found.sort_unstable();
        (found, probes)
    }

    #[test]
    fn every_core_at_both_ends_gets_a_path() {
        assert_eq!(core_pairs([1, 1]), [[0, 0]]);
        assert_eq!(core_pairs([2, 3]), [[0, 0], [1, 1], [0, 2]]);
    }

    #[test]
    fn a_routed_fabric_costs_one_probe_a_port() {
        let straight = (0..8).map(|port| [port, port]).collect();
        assert_eq!(rails([8, 8], |_| true), (straight, 8));
    }

    #[test]
    fn isolated_rails_are_found_whatever_their_order() {
        let crossed: Vec<_> = (0..8).map(|port| [port, (port * 3) % 8]).collect();
        assert_eq!(rails([8, 8], |pair| crossed.contains(&pair)).0, crossed);
        assert_eq!(rails([2, 2], |_| false), (vec![], 4));
    }

    #[test]
    fn the_host_with_more_ports_spreads_them_evenly() {
        let (found, _) = rails([2, 8], |_| true);
        assert_eq!((found.len(), ports_in_use(&found)), (8, 10));
        assert_eq!(found.iter().filter(|rail| rail[0] == 0).count(), 4);
    }

    #[test]
    fn ports_of_one_subnet_are_tried_first() {
        let pairs = likeliest_first([&[0x0a00_0105, 0x0a00_0205], &[0x0a00_0206, 0x0a00_0106]]);
        assert_eq!(cover(&pairs), [[0, 1], [1, 0]]);
    }

    #[test]
    fn paths_share_out_the_nearest_rails() {
        let rails = [[0, 0], [1, 1], [2, 2]];
        let chosen = [0, 1, 2].map(|path| nearest(&rails, path, |[port, _]| u32::from(port == 0)));
        assert_eq!(chosen, [[1, 1], [2, 2], [1, 1]]);
    }
}

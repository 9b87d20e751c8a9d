//! The posted receives that have not met a message, indexed so that finding, adding and removing
//! one does not cost more as they grow in number.

#![forbid(unsafe_code)]

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::pending::{Token, place_of};

/// What a receive takes. Those with the same pattern wait in one queue.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Pattern {
    /// The sender's link, or 0 for any.
    link: usize,
    mask: u64,
    /// Only the bits of the mask.
    tag: u64,
}

impl Pattern {
    pub fn new(link: Option<usize>, tag: u64, mask: u64) -> Self {
        Self {
            link: link.unwrap_or(0),
            mask,
            tag: tag & mask,
        }
    }

    fn shape(&self) -> Shape {
        (self.link != 0, self.mask)
    }
}

/// Whether a pattern names a sender, and its mask. A program uses only a few.
type Shape = (bool, u64);

/// A member of a circular list, at its operation's place in the table.
#[derive(Clone, Copy, Default)]
struct Node {
    /// 0 if the place is not in use.
    token: Token,
    pattern: Pattern,
    earlier: usize,
    later: usize,
}

#[derive(Default)]
pub(super) struct Receives {
    /// The place of each queue's oldest receive.
    heads: FxHashMap<Pattern, usize>,
    /// The shapes in use, and how many queues have each.
    shapes: Vec<(Shape, usize)>,
    nodes: Vec<Node>,
}

impl Receives {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.shapes.is_empty()
    }

    /// Adds a receive, in the order of the posts.
    pub fn insert(&mut self, token: Token, pattern: Pattern) {
        let (place, nodes) = (place_of(token), &mut self.nodes);
        if nodes.len() <= place {
            nodes.resize(place + 1, Node::default());
        }
        let (earlier, later) = match self.heads.entry(pattern) {
            Entry::Vacant(queue) => {
                queue.insert(place);
                match self.shapes.iter_mut().find(|it| it.0 == pattern.shape()) {
                    Some((_, queues)) => *queues += 1,
                    None => self.shapes.push((pattern.shape(), 1)),
                }
                (place, place)
            }
            Entry::Occupied(mut queue) => {
                let head = *queue.get();
                let mut earlier = nodes[head].earlier;
                if token < nodes[head].token {
                    queue.insert(place);
                } else {
                    while nodes[earlier].token > token {
                        earlier = nodes[earlier].earlier;
                    }
                }
                (earlier, nodes[earlier].later)
            }
        };
        (nodes[earlier].later, nodes[later].earlier) = (place, place);
        nodes[place] = Node {
            token,
            pattern,
            earlier,
            later,
        };
    }

    pub fn contains(&self, token: Token) -> bool {
        self.nodes
            .get(place_of(token))
            .is_some_and(|node| node.token == token)
    }

    /// Takes a receive out, if it is here.
    pub fn remove(&mut self, token: Token) {
        if !self.contains(token) {
            return;
        }
        let place = place_of(token);
        let Node {
            pattern,
            earlier,
            later,
            ..
        } = std::mem::take(&mut self.nodes[place]);
        if later != place {
            (self.nodes[earlier].later, self.nodes[later].earlier) = (later, earlier);
            self.heads.entry(pattern).and_modify(|head| {
                if *head == place {
                    *head = later;
                }
            });
            return;
        }
        self.heads.remove(&pattern);
        self.shapes.retain_mut(|(shape, queues)| {
            *queues -= usize::from(*shape == pattern.shape());
            *queues > 0
        });
    }

    /// The oldest receive that takes a message with `tag` from `link`.
    #[inline(always)]
    pub fn first(&self, link: usize, tag: u64) -> Option<Token> {
        if self.is_empty() {
            None
        } else {
            self.first_where(link, tag, |_| true)
        }
    }

    /// The oldest of those that also passes `test`.
    pub fn first_where(
        &self,
        link: usize,
        tag: u64,
        test: impl Fn(Token) -> bool,
    ) -> Option<Token> {
        let in_queue = |&((names_sender, mask), _): &(Shape, usize)| {
            let head = *self
                .heads
                .get(&Pattern::new(names_sender.then_some(link), tag, mask))?;
            let next = |&place: &usize| Some(self.nodes[place].later).filter(|&it| it != head);
            std::iter::successors(Some(head), next)
                .map(|place| self.nodes[place].token)
                .find(|&token| test(token))
        };
        self.shapes.iter().filter_map(in_queue).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::record::MAX_DEPTH;

    #[test]
    fn the_index_agrees_with_a_scan_in_posting_order() {
        let mut seed = 7u64;
        let mut random = |below: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            (seed >> 33) % below
        };
        let (mut receives, mut plain) = (Receives::default(), [None::<(Token, Pattern)>; 48]);
        for round in 1..20_000 {
            let place = random(48) as usize;
            match plain[place].take() {
                Some((token, _)) => receives.remove(token),
                None => {
                    // Some are older than those already there, as a receive that is posted again is.
                    let token = (round + random(100)) * MAX_DEPTH as u64 + place as u64;
                    let mask = [0, 1, u64::MAX][random(3) as usize];
                    let pattern = Pattern::new(Some(random(3) as usize), random(4), mask);
                    receives.insert(token, pattern);
                    plain[place] = Some((token, pattern));
                }
            }
            let (link, tag) = (1 + random(2) as usize, random(4));
            let takes = |it: &Pattern| [0, link].contains(&it.link) && it.tag == tag & it.mask;
            let takers = || {
                plain
                    .iter()
                    .flatten()
                    .filter(|it| takes(&it.1))
                    .map(|it| it.0)
            };
            assert_eq!(receives.first(link, tag), takers().min());
            let is_odd = |token| token % 2 == 1;
            assert_eq!(
                receives.first_where(link, tag, is_odd),
                takers().filter(|&it| is_odd(it)).min()
            );
        }
    }
}

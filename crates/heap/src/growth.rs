//! Notices in a live job that tensors pile up, and finds the variable in which they do.
//!
//! Two censuses, a few steps apart, count the tensors below each object that the job can reach.

use std::collections::HashMap;

/// A pair that finds nothing may have caught a warm-up, but a job gets only so many.
const ATTEMPTS: u32 = 3;

/// The rises in a row that call for the first census: of the count of blocks, and of their bytes.
const RISES: [u32; 2] = [2, 8];

/// The further rises before the second.
const BETWEEN: u32 = 2;

const MAX_HOLDERS: usize = 4;

/// A figure's run of record highs.
#[derive(Debug, Clone, Copy, Default)]
struct Rises {
    /// The record, and the one before it.
    highs: Option<(i64, i64)>,
    count: u32,
    latest: i64,
    /// How often it has fallen, and risen since.
    falls: u32,
    climb: u32,
}

impl Rises {
    /// Whether `value` is a record.
    fn note(&mut self, value: i64) -> bool {
        let latest = self.highs.map_or(value, |_| self.latest);
        let (high, before) = *self.highs.get_or_insert((value, value));
        self.latest = value;
        if value < latest {
            (self.falls, self.climb) = (self.falls.saturating_add(1), 0);
        }
        self.climb = self.climb.saturating_add(u32::from(value > latest));
        if value > high {
            (self.highs, self.count) = (Some((value, high)), self.count + 1);
        } else if value > latest && self.climb >= self.falls.saturating_add(2) {
            // A record from before a rare fall, as when set-up's garbage is freed, no longer stands.
            (self.highs, self.count) = (Some((value, latest)), self.climb);
            return true;
        } else if value <= before {
            self.count = 0;
        }
        value > high
    }
}

/// Which census to take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// The one to compare with.
    First,
    /// The one that is compared.
    Second,
}

/// Decides when to look.
#[derive(Debug, Clone, Default)]
pub struct Watch {
    rises: [Rises; 2],
    attempts: u32,
    /// The rises still to come before the second census.
    waits_for: Option<u32>,
}

impl Watch {
    /// Step `number` has ended with so many live blocks, of so many bytes.
    pub fn step(&mut self, number: u64, blocks: i64, bytes: u64) -> Option<Order> {
        // The steps that the job marks end at another point than those that were inferred.
        if number == 1 {
            (self.rises, self.waits_for) = Default::default();
        }
        let rose = self.rises[0].note(blocks) | self.rises[1].note(bytes as i64);
        if let Some(left) = self.waits_for {
            self.waits_for = Some(left - u32::from(rose)).filter(|&it| it > 0);
            return self.waits_for.is_none().then_some(Order::Second);
        }
        let is_steady = (0..2).any(|at| self.rises[at].count >= RISES[at] << (2 * self.attempts));
        (rose && is_steady && self.attempts < ATTEMPTS).then(|| {
            (self.attempts, self.waits_for) = (self.attempts + 1, Some(BETWEEN));
            Order::First
        })
    }

    /// A holder has been found, which is all that we wanted.
    pub fn finish(&mut self) {
        self.attempts = ATTEMPTS;
    }
}

/// What lies below an object.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Weight {
    /// Tensors.
    pub tensors: u64,
    /// Nodes of their autograd graphs.
    pub nodes: u64,
    /// Their bytes.
    pub bytes: u64,
}

impl Weight {
    /// The gain in things, and then in bytes.
    fn above(self, other: Self) -> (u64, u64) {
        let things = (self.tensors + self.nodes).saturating_sub(other.tensors + other.nodes);
        (things, self.bytes.saturating_sub(other.bytes))
    }
}

/// The shortest way from a variable to each object. Variables and objects are numbered alike.
#[derive(Debug, Default)]
pub struct Census {
    /// What tells each from others in the next census, and the one that holds it, which is earlier.
    pub nodes: Vec<(u64, Option<usize>)>,
    weights: HashMap<usize, Weight>,
}

/// Something that has gained.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Holder {
    /// From its variable down to it.
    pub way: Vec<usize>,
    /// All that is below it.
    pub weight: Weight,
}

impl Census {
    /// From a node up to its variable.
    pub fn way_up(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&it| self.nodes[it].1)
    }

    /// Adds up the weights of the tensors, each given with its node.
    pub fn weigh(&mut self, tensors: impl IntoIterator<Item = (usize, Weight)>) {
        self.weights.extend(tensors);
        // Addresses are reused, so a thing is the same only if it is in the same place too.
        for node in 0..self.nodes.len() {
            let of_holder = self.nodes[node].1.map_or(0, |it| self.nodes[it].0);
            self.nodes[node].0 ^= of_holder.wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(29);
        }
        for node in (0..self.nodes.len()).rev() {
            if let (Some(&own), Some(holder)) = (self.weights.get(&node), self.nodes[node].1) {
                let sum = self.weights.entry(holder).or_default();
                (sum.tensors, sum.nodes) = (sum.tensors + own.tensors, sum.nodes + own.nodes);
                sum.bytes = sum.bytes.saturating_add(own.bytes);
            }
        }
    }

    /// All that the next census needs of this one.
    pub fn into_weights(self) -> HashMap<u64, Weight> {
        self.weights.iter().map(|(&node, &weight)| (self.nodes[node].0, weight)).collect()
    }

    /// For each variable that has gained, the innermost thing that accounts for it. Largest first.
    pub fn holders(&self, before: &HashMap<u64, Weight>) -> Vec<Holder> {
        let mut children = HashMap::<Option<usize>, Vec<usize>>::new();
        self.weights.keys().for_each(|&it| children.entry(self.nodes[it].1).or_default().push(it));
        let earlier = |node: usize| before.get(&self.nodes[node].0).copied();
        let gain = |node: usize| self.weights[&node].above(earlier(node).unwrap_or_default());
        let grown = |holder: Option<usize>| {
            let all = children.get(&holder).into_iter().flatten().copied();
            all.filter(|&it| earlier(it).is_some() && gain(it) != (0, 0))
        };
        let (mut open, mut found): (Vec<_>, _) = (grown(None).collect(), Vec::new());
        while let Some(node) = open.pop() {
            let (count, (things, bytes)) = (open.len(), gain(node));
            open.extend(grown(Some(node)).filter(|&it| things == 0 || gain(it).0 > 0));
            if open.len() > count {
                continue;
            }
            // Its one child that could account for the gain is new, as after `x = x + y`.
            let mut way: Vec<_> = self.way_up(node).collect();
            way.reverse();
            let new = children
                .get(&Some(node))
                .into_iter()
                .flatten()
                .filter(|&&it| earlier(it).is_none());
            let heaviest = new.max_by_key(|&&it| (gain(it), it));
            way.extend(heaviest.filter(|&&it| gain(it).0 >= things && gain(it).1 >= bytes));
            found.push(((things > 0, bytes, things), way));
        }
        found.sort_by(|a, b| b.cmp(a));
        // Where things pile up, a batch that happens to be larger is beside the point.
        let has_things = found.first().is_some_and(|it| it.0.0);
        let found = found.into_iter().filter(|it| it.0.0 == has_things).take(MAX_HOLDERS);
        found.map(|(_, way)| Holder { weight: self.weights[&way[way.len() - 1]], way }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn orders(blocks: impl Fn(u64) -> i64) -> Vec<u64> {
        let mut watch = Watch::default();
        (1..=500).filter(|&step| watch.step(step, blocks(step), 0).is_some()).collect()
    }

    #[test]
    fn only_steady_growth_gets_a_look_and_ever_more_seldom() {
        assert_eq!(orders(|step| step as i64), [3, 5, 9, 11, 33, 35]);
        assert_eq!(orders(|step| step as i64 / 100), [200, 400]);
        assert_eq!(orders(|step| step.min(2) as i64), [0; 0]);
        assert_eq!(orders(|step| (step % 2 * step) as i64), [0; 0]);
    }

    #[test]
    fn a_climb_after_one_fall_gets_a_look_and_noise_below_the_record_does_not() {
        let falling_at = |at| move |step| step as i64 - if step < at { 0 } else { 9000 };
        assert_eq!(orders(falling_at(2))[..2], [5, 7]);
        assert_eq!(orders(falling_at(4))[..2], [3, 8]);
        let sawtooth = |step| if step < 20 { 9000 - step as i64 } else { step as i64 % 10 };
        assert_eq!(orders(sawtooth), [0; 0]);
    }

    #[test]
    fn the_holder_is_the_innermost_thing_that_has_gained() {
        // The variable 1 holds an object 2 with a batch and the list 3. The variable 9 is rebound.
        let census = |batch, items: &[u64], total, nodes| {
            let mut census = Census::default();
            census.nodes.extend([(1, None), (9, None), (2, Some(0)), (3, Some(2))]);
            census.nodes.extend([(batch, Some(2)), (total, Some(1))]);
            census.nodes.extend(items.iter().map(|&id| (id, Some(3))));
            let tensor =
                |node| Weight { tensors: 1, nodes: if node == 5 { nodes } else { 0 }, bytes: 4 };
            census.weigh((4..census.nodes.len()).map(|node| (node, tensor(node))));
            census
        };
        let before = census(50, &[60], 70, 10).into_weights();
        // A new item has the address of the earlier total.
        let found = census(51, &[60, 61, 70], 71, 30).holders(&before);
        assert_eq!(
            found.iter().map(|it| &it.way[..]).collect::<Vec<_>>(),
            [&[0, 2, 3][..], &[1, 5]]
        );
        assert_eq!((found[0].weight.tensors, found[1].weight.nodes), (3, 30));
    }
}

//! Finds the right name for a misspelt one.

/// The candidate nearest to `wrong`, if any is near enough to be what the user meant.
pub(crate) fn nearest<'a>(wrong: &str, candidates: &[&'a str]) -> Option<&'a str> {
    let wrong = wrong.to_ascii_lowercase();
    let scored = candidates.iter().filter_map(|&candidate| {
        let right = candidate.to_ascii_lowercase();
        let distance = strsim::damerau_levenshtein(&wrong, &right);
        let abbreviated = wrong.len().min(right.len()) >= 3
            && (right.contains(&wrong) || wrong.starts_with(&right));
        (distance <= right.len().div_ceil(3) || abbreviated).then_some((distance, candidate))
    });
    scored
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, candidate)| candidate)
}

/// The end of a message about `wrong`: the nearest candidate, or else all of them.
pub(crate) fn hint(wrong: &str, candidates: &[&str]) -> String {
    match nearest(wrong, candidates) {
        Some(right) => format!("did you mean \"{right}\"?"),
        None => format!("choose from {}", candidates.join(", ")),
    }
}

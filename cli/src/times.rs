//! The values of flags that are times.

use std::time::Duration;

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse::<f64>().ok().filter(|seconds| (0.01..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds, from 0.01 to 86400")
}

/// Google's limit for flex-start.
pub const LONGEST_RUN: Duration = Duration::from_secs(7 * 86_400);

/// As gcloud writes it: `1d2h3m4s`.
pub fn with_units(text: &str) -> Option<Duration> {
    let text = text.trim().to_ascii_lowercase();
    let part = |part: &str| {
        let mut units = [('d', 86_400), ('h', 3600), ('m', 60), ('s', 1)].into_iter();
        units.find_map(|(unit, seconds)| Some(u64::from(part.strip_suffix(unit)?.parse::<u32>().ok()?) * seconds))
    };
    let seconds: Option<u64> = text.split_inclusive(|c: char| !c.is_ascii_digit()).map(part).sum();
    seconds.map(Duration::from_secs).filter(|run| !run.is_zero() && *run <= LONGEST_RUN)
}

pub fn run_duration(text: &str) -> Result<Duration, &'static str> {
    with_units(text).ok_or("give up to 7 days, as in 90m, 72h or 1d12h")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_has_units_and_a_limit() {
        assert_eq!(run_duration("1d2h3m4s"), Ok(Duration::from_secs(93_784)));
        assert_eq!(run_duration("168h"), Ok(LONGEST_RUN));
        for text in ["", "90", "0s", "7d1s", "-1h", "1.5h", "h", "1w", "99999999999d"] {
            assert!(run_duration(text).is_err(), "{text}");
        }
    }
}

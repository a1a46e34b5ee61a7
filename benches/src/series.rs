//! The results of one measurement, with a value for each round.

#[derive(Clone, Default)]
pub struct Series(pub Vec<f64>);

impl Series {
    fn sorted(&self) -> Vec<f64> {
        let mut values = self.0.clone();
        values.sort_by(f64::total_cmp);
        values
    }

    pub fn median(&self) -> f64 {
        let values = self.sorted();
        values
            .get(values.len() / 2)
            .map_or(f64::NAN, |upper| (upper + values[(values.len() - 1) / 2]) / 2.0)
    }

    /// Divides each round's value by `other`'s value for the same round.
    pub fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours / theirs).collect())
    }

    /// Formats the median, followed by the minimum and maximum. An empty series is a dash.
    pub fn show(&self, scale: f64, decimals: usize) -> String {
        let values = self.sorted();
        let number = |value: f64| format!("{:.decimals$}", value * scale);
        match (values.first(), values.last()) {
            (Some(&least), Some(&most)) => {
                // A dash is hard to read beside a minus sign.
                let to = if least < 0.0 { " to " } else { "–" };
                format!("{} ({}{to}{})", number(self.median()), number(least), number(most))
            }
            _ => "–".to_owned(),
        }
    }
}

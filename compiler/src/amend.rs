//! Amends a table that is in use: with rules for code that was left to be analysed on demand, and
//! with repairs of wrong CFI.

use crate::elf::{Image, Input};
use crate::rows::Rows;
use crate::{Artifact, Error, Rule, Table, synth};

/// Returns an artifact that was cut short, with [`Rule::Pending`] for the code that has no rules.
pub fn defer_gaps(elf: &dyn Input, artifact: &Artifact) -> Result<Artifact, Error> {
    let image = Image::open(elf)?;
    let mut rows = artifact.table().to_rows();
    rows.overlay(&Rows::uniform(&synth::gaps_to_defer(&image, &rows), Rule::Pending));
    rebuild(&image, artifact, &rows)
}

/// Holds what each amendment of one binary would otherwise read again.
#[derive(Default)]
pub struct Amender {
    facts: Option<synth::BinaryFacts>,
}

impl Amender {
    /// Returns the artifact with `repairs` in place of its own rows, and with no rule pending at
    /// any of `addresses`.
    pub fn amend(
        &mut self,
        elf: &dyn Input,
        artifact: &Artifact,
        addresses: &[u64],
        repairs: &Rows,
    ) -> Result<Artifact, Error> {
        let image = Image::open(elf)?;
        let mut rows = artifact.table().to_rows();
        rows.overlay(repairs);
        if !addresses.is_empty() {
            let facts = match &mut self.facts {
                Some(facts) => facts,
                none => none.insert(synth::BinaryFacts::read(&image)?),
            };
            rows = facts.analyse_around(&image, rows, addresses);
        }
        rebuild(&image, artifact, &rows)
    }
}

/// Returns the artifact with no rule, not even a pending one, for the code that is still pending.
pub fn give_up(artifact: &Artifact) -> Result<Artifact, Error> {
    let (table, spans) = (artifact.table(), artifact.table().spans().iter());
    let mut rows = table.to_rows();
    rows.take(&Rule::Pending);
    let code = Vec::from_iter(spans.map(|span| span.start..span.start + span.len));
    Ok(artifact.with_table(Table::build(table.arch(), &rows, &code)?))
}

fn rebuild(image: &Image, artifact: &Artifact, rows: &Rows) -> Result<Artifact, Error> {
    Ok(artifact.with_table(Table::build(artifact.arch(), rows, &image.headers.code())?))
}

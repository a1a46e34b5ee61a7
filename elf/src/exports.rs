//! Finds one exported symbol by the dynamic loader's hash tables, in a few small reads.

use object::{Endian, elf};

use crate::{Elf, ElfSymbol, Error, Input, LazyBytes};

/// No linker makes a longer chain, and a damaged one may loop.
const MAX_CHAIN: u32 = 4096;

impl<I: Input + Clone> Elf<I> {
    /// Returns the symbol of this name that `.dynsym` defines.
    pub fn exported_symbol(&self, name: &str) -> Result<Option<ElfSymbol>, Error> {
        let dynamic = self.dynamic_section()?;
        let candidates = match [elf::DT_GNU_HASH, elf::DT_HASH].map(|tag| dynamic.address(tag)) {
            [Some(table), _] => self.gnu_candidates(&self.contents_from(table)?, name)?,
            [_, Some(table)] => self.sysv_candidates(&self.contents_from(table)?, name)?,
            _ => Vec::new(),
        };
        if candidates.is_empty() {
            return Ok(None);
        }
        let symbols = self.dynamic_symbols()?;
        for index in candidates {
            let symbol = symbols.get(index)?;
            if symbol.section != elf::SHN_UNDEF && symbols.name(&symbol)? == name {
                return Ok(Some(symbol));
            }
        }
        Ok(None)
    }

    fn table_word(&self, table: &LazyBytes<I>, index: u64) -> Result<u32, Error> {
        let bytes = table.read(4 * index, 4)?;
        Ok(self.format().endian.read_u32(*bytes.first_chunk().ok_or(Error::OutOfBounds)?))
    }

    /// Returns the indexes of the symbols whose GNU hash is that of `name`.
    fn gnu_candidates(&self, table: &LazyBytes<I>, name: &str) -> Result<Vec<u32>, Error> {
        let (word, hash) = (|index| self.table_word(table, index), elf::gnu_hash(name.as_bytes()));
        let (buckets, first_symbol) = (word(0)?, word(1)?);
        let bloom_words = u64::from(word(2)?) * u64::from(self.format().address_size() / 4);
        let Some(bucket) = hash.checked_rem(buckets) else { return Ok(Vec::new()) };
        let (start, mut found) = (word(4 + bloom_words + u64::from(bucket))?, Vec::new());
        if start == 0 || start < first_symbol {
            return Ok(found);
        }
        for index in start..start.saturating_add(MAX_CHAIN) {
            let entry =
                word(4 + bloom_words + u64::from(buckets) + u64::from(index - first_symbol))?;
            found.extend((entry | 1 == hash | 1).then_some(index));
            if entry & 1 != 0 {
                break;
            }
        }
        Ok(found)
    }

    /// Returns the indexes of the symbols in the bucket of `name`.
    fn sysv_candidates(&self, table: &LazyBytes<I>, name: &str) -> Result<Vec<u32>, Error> {
        let word = |index| self.table_word(table, index);
        let (buckets, mut found) = (word(0)?, Vec::new());
        let Some(bucket) = elf::hash(name.as_bytes()).checked_rem(buckets) else {
            return Ok(found);
        };
        let mut index = word(2 + u64::from(bucket))?;
        while index != 0 && found.len() < MAX_CHAIN as usize {
            found.push(index);
            index = word(2 + u64::from(buckets) + u64::from(index))?;
        }
        Ok(found)
    }
}

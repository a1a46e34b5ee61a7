//! The options that say where artifacts are looked for and kept.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use crate::binary::cache::{ArtifactCache, CacheOptions, DEFAULT_SIZE};
use crate::host::{Caller, Warnings, quantities};

#[derive(clap::Args)]
#[command(next_help_heading = "Artifacts")]
pub struct CacheArgs {
    /// Keep compiled artifacts here [default: $XDG_CACHE_HOME/ehbpf]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Neither read nor write the cache
    #[arg(long)]
    pub no_cache: bool,
    /// Evict the least recently used artifacts beyond this size
    #[arg(long, value_name = "SIZE", default_value = DEFAULT_SIZE, value_parser = quantities::size)]
    max_cache_size: u64,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Artifacts")]
pub struct ArtifactArgs {
    /// Look here for compiled artifacts first; may be repeated
    #[arg(long, value_name = "DIR")]
    artifacts: Vec<PathBuf>,
    #[command(flatten)]
    cache: CacheArgs,
}

impl CacheArgs {
    pub fn options(&self) -> CacheOptions {
        CacheOptions {
            artifacts: Vec::new(),
            directory: self.cache_dir.clone(),
            no_cache: self.no_cache,
            max_bytes: self.max_cache_size,
        }
    }
}

impl ArtifactArgs {
    pub fn open(&self, caller: Option<&Caller>, warnings: &Warnings) -> Result<Arc<ArtifactCache>> {
        let options = CacheOptions { artifacts: self.artifacts.clone(), ..self.cache.options() };
        ArtifactCache::open(&options, caller, warnings).map(Arc::new)
    }
}

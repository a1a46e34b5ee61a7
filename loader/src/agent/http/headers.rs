//! HTTP headers that may hold secrets. No message ever quotes any part of them.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use percent_encoding::percent_decode;
use ureq::http::{HeaderMap, HeaderName, HeaderValue};

const MAX_FILE_BYTES: u64 = 4 << 20;
/// A shorter word, such as a tenant's number, is not redacted: it is no secret, and would match in
/// every message.
const MIN_SECRET_BYTES: usize = 4;

pub struct RequestHeaders {
    fixed: HeaderMap,
    /// A file that is read again for each request, so that a token can be rotated. A pipe can only
    /// be read once, so its headers go in `fixed`.
    file: Option<PathBuf>,
}

impl RequestHeaders {
    /// Takes the headers from the first of `variables` that is set. Headers in `file` override
    /// them.
    pub fn new(variables: &[&str], file: Option<&Path>) -> Result<Self> {
        let set = |&name| Some((name, std::env::var_os(name).filter(|list| !list.is_empty())?));
        let mut fixed = match variables.iter().find_map(set) {
            Some((name, list)) => from_list(list.as_bytes()).with_context(|| name.to_owned())?,
            None => HeaderMap::new(),
        };
        if let Some(path) = file.filter(|path| !path.is_file()) {
            fixed.extend(from_file(path)?);
        }
        Ok(Self { fixed, file: file.filter(|path| path.is_file()).map(Path::to_owned) })
    }

    pub(super) fn read(&self) -> Result<HeaderMap> {
        let mut headers = self.fixed.clone();
        headers.extend(self.file.as_deref().map(from_file).transpose()?.unwrap_or_default());
        Ok(headers)
    }
}

pub(super) fn read_small_file(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("can't read {}", path.display()))?;
    let limit = MAX_FILE_BYTES >> 20;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{} is over {limit} MiB", path.display());
    Ok(bytes)
}

fn from_file(path: &Path) -> Result<HeaderMap> {
    from_lines(&read_small_file(path)?).with_context(|| path.display().to_string())
}

/// Parses one `Name: value` on each line, as `curl -H @FILE` does.
pub fn from_lines(text: &[u8]) -> Result<HeaderMap> {
    let (text, ..) = encoding_rs::UTF_8.decode(text);
    let lines = text.as_bytes().split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).zip(1..);
    let mut headers = HeaderMap::new();
    for (line, number) in lines.filter(|(line, _)| !line.is_empty() && !line.starts_with(b"#")) {
        split(line, b':')
            .and_then(|(name, value)| insert(&mut headers, name, value))
            .with_context(|| format!("line {number} is not `Name: value`"))?;
    }
    Ok(headers)
}

/// Parses `name=value,name=value`, with percent escapes in the values.
pub fn from_list(text: &[u8]) -> Result<HeaderMap> {
    let entries = text.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).zip(1..);
    let mut headers = HeaderMap::new();
    for (entry, number) in entries.filter(|(entry, _)| !entry.is_empty()) {
        split(entry, b'=')
            .and_then(|(name, value)| {
                insert(&mut headers, name, &Vec::from_iter(percent_decode(value)))
            })
            .with_context(|| format!("entry {number} is not `name=value`"))?;
    }
    Ok(headers)
}

fn split(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = text.iter().position(|&byte| byte == separator)?;
    Some((text[..at].trim_ascii(), text[at + 1..].trim_ascii()))
}

fn insert(headers: &mut HeaderMap, name: &[u8], value: &[u8]) -> Option<()> {
    const MAX_HEADERS: usize = 100;
    let mut value = HeaderValue::from_bytes(value).ok().filter(|_| headers.len() < MAX_HEADERS)?;
    value.set_sensitive(true);
    headers.insert(HeaderName::from_bytes(name).ok()?, value);
    Some(())
}

/// Returns the text with each word of these headers' values replaced by `***`.
pub(super) fn redact(text: &str, headers: &HeaderMap) -> String {
    let words = headers.values().flat_map(|value| value.as_bytes().split(u8::is_ascii_whitespace));
    let mut words: Vec<_> = words.filter(|word| word.len() >= MIN_SECRET_BYTES).collect();
    // The longest word is replaced first, since one may contain another.
    words.sort_by_key(|word| std::cmp::Reverse(word.len()));
    let hide = |text: String, word| text.replace(&*String::from_utf8_lossy(word), "***");
    words.into_iter().fold(text.to_owned(), hide)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_and_lists_read_the_same() {
        let file =
            from_lines(b"\xef\xbb\xbf# note\r\n\r\nAuthorization:  Basic a:b== \r\nX-Org: 1");
        let list = from_list(b"authorization=Basic%20a:b==, X-Org = 1,");
        assert_eq!(file.as_ref().unwrap()["authorization"], "Basic a:b==");
        assert_eq!(file.unwrap(), list.unwrap());
    }

    #[test]
    fn errors_give_the_place_and_none_of_the_text() {
        let error = from_lines(b"A: b\nBearer hunter2\n").unwrap_err();
        assert_eq!(format!("{error:#}"), "line 2 is not `Name: value`");
        let error = from_list(b"a=hunter2%0d%0aHost: b").unwrap_err();
        assert_eq!(format!("{error:#}"), "entry 1 is not `name=value`");
    }
}

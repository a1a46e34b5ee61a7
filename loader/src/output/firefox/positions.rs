//! Gives frames their files and lines, for which `fxprof-processed-profile` has no interface.
//!
//! Such a frame is built with a label that stands for its position. The JSON is then amended.

use foldhash::HashMap;
use serde_json::Value;

/// The name, the file and the line that each label stands for.
#[derive(Default)]
pub(super) struct Positions(HashMap<String, (String, String, u32)>);

impl Positions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the label for a position. `name` and `file` are tokens, so no other text is like it.
    pub fn label(&mut self, name: String, file: String, line: u32) -> String {
        let label = format!("{name} {file} {line}");
        self.0.insert(label.clone(), (name, file, line));
        label
    }

    pub fn fill_in(&self, profile: &mut Value) {
        for thread in profile["threads"].as_array_mut().into_iter().flatten() {
            self.fill_in_thread(thread);
        }
    }

    fn fill_in_thread(&self, thread: &mut Value) -> Option<()> {
        let index = |value: &Value| value.as_u64().map(|it| it as usize);
        let mut strings = std::mem::take(thread["stringArray"].as_array_mut()?);
        // Each label has got a function of its own. The first of those with one name and file serves all.
        let (mut shared, mut first) = (HashMap::default(), HashMap::default());
        let functions = &mut thread["funcTable"];
        for function in 0..index(&functions["length"])? {
            let label = index(&functions["name"][function])?;
            let Some((name, file, line)) = strings[label].as_str().and_then(|it| self.0.get(it))
            else {
                continue;
            };
            strings[label] = name.as_str().into();
            let kept = *first.entry((name, file)).or_insert_with(|| {
                functions["fileName"][function] = strings.len().into();
                // The profiler can show only the frames with this flag.
                functions["isJS"][function] = true.into();
                strings.push(file.as_str().into());
                function
            });
            shared.insert(function, (kept, Some(*line).filter(|&line| line != 0)));
        }
        thread["stringArray"] = strings.into();
        let frames = &mut thread["frameTable"];
        for frame in 0..index(&frames["length"])? {
            if let Some(&(function, line)) = shared.get(&index(&frames["func"][frame])?) {
                (frames["func"][frame], frames["line"][frame]) = (function.into(), line.into());
            }
        }
        Some(())
    }
}

//! The status line, as bytes on a pseudo-terminal and as tmux shows it.

use std::time::{Duration, Instant};

use ehbpf_verifier_tests::workloads;

use super::recorder::Recorder;

/// A pane of a tmux server of the test's own, with a shell in it.
struct Screen(Recorder);

impl Screen {
    /// The recorded script can call `step N`, which is busy until [`Self::allow`] is given N.
    fn recording(script: &str) -> Option<Self> {
        let screen = Self(Recorder::new()?);
        let step = "step() { until [ -e go$1 ]; do :; done; }";
        std::fs::write(screen.0.path("job"), format!("{step}\n{script}")).unwrap();
        screen.tmux("-f /dev/null new -d -x 100 -y 10 'PS1=% exec bash --norc'");
        screen.wait_for("%");
        screen.tmux("send '$RECORD -- sh job; echo status $?' Enter");
        Some(screen)
    }

    fn tmux(&self, arguments: &str) -> String {
        let output = self.0.run(&format!("tmux -S socket {arguments}"));
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn allow(&self, step: u32) {
        std::fs::write(self.0.path(&format!("go{step}")), "").unwrap();
    }

    /// Returns every row of the pane, including those that have scrolled away.
    #[track_caller]
    fn wait_until(&self, is_reached: impl Fn(&str) -> bool) -> String {
        let started = Instant::now();
        loop {
            let rows = self.tmux("capture-pane -p -S -");
            if is_reached(&rows) {
                return rows;
            }
            assert!(started.elapsed() < Duration::from_secs(60), "{rows}");
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    #[track_caller]
    fn wait_for(&self, text: &str) -> String {
        self.wait_until(|rows| rows.contains(text))
    }

    /// Waits until the bottom row, and no other, shows more than this many samples. Returns the
    /// count.
    #[track_caller]
    fn wait_for_line(&self, more_than: u64) -> u64 {
        let shown = |rows: &str| samples_in(rows.lines().last()?);
        let is_right = |rows: &str| shown(rows) > Some(more_than) && lines_in(rows) == 1;
        shown(&self.wait_until(is_right)).unwrap()
    }

    fn scrolls_every_row(&self) -> bool {
        let region = self.tmux("display -p '#{scroll_region_lower} #{pane_height}'");
        let numbers: Vec<u32> = region.split_whitespace().map(|n| n.parse().unwrap()).collect();
        numbers[0] + 1 == numbers[1]
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        (1..=3).for_each(|step| self.allow(step));
        self.0.run("tmux -S socket kill-server");
    }
}

fn samples_in(line: &str) -> Option<u64> {
    let (before, _) = line.split_once(" samples, ")?;
    before.rsplit(' ').next()?.replace(',', "").parse().ok()
}

fn lines_in(rows: &str) -> usize {
    rows.matches(" lost").count()
}

#[test]
fn a_commands_output_and_the_summary_are_left_as_they_were() {
    let script = "seq 20; printf 'half '; step 1; echo whole; step 2; seq 21 50 >&2";
    let Some(screen) = Screen::recording(script) else {
        return;
    };
    // The loop has few stacks, so nearly all of these are counted in the kernel.
    let samples = screen.wait_for_line(screen.wait_for_line(300));
    screen.wait_for("% whole, 0 lost");
    screen.allow(1);
    screen.wait_for("half whole");
    screen.tmux("resize-window -x 90 -y 16");
    let samples = screen.wait_for_line(screen.wait_for_line(samples));
    screen.allow(2);
    let rows = screen.wait_for("status 0");

    let numbers = |range: std::ops::RangeInclusive<u32>| range.map(|n| format!("{n}\n"));
    let printed: String =
        numbers(1..=20).chain(["half whole\n".to_owned()]).chain(numbers(21..=50)).collect();
    assert!(rows.contains(&format!("\n{printed}ehbpf: ")) && lines_in(&rows) == 0, "{rows}");
    assert!(screen.scrolls_every_row());
    let stats = std::fs::read(screen.0.path("out.json")).unwrap();
    let stats: serde_json::Value = serde_json::from_slice(&stats).unwrap();
    assert!(stats["samples"].as_u64().unwrap() >= samples);
}

#[test]
fn the_terminal_is_given_back_to_an_editor_and_at_ctrl_z() {
    let script = "step 1; stty -icanon; step 2; stty icanon; step 3";
    let Some(screen) = Screen::recording(script) else {
        return;
    };
    screen.wait_for_line(0);
    assert!(!screen.scrolls_every_row());
    screen.allow(1);
    screen.wait_until(|rows| lines_in(rows) == 0);
    assert!(screen.scrolls_every_row());
    screen.allow(2);
    screen.wait_for_line(0);

    screen.tmux("send C-z");
    let rows = screen.wait_for("Stopped");
    assert!(lines_in(&rows) == 0 && screen.scrolls_every_row(), "{rows}");
    screen.tmux("send fg Enter");
    screen.wait_for_line(0);
    screen.allow(3);
    screen.wait_for("wrote out.folded");
}

#[test]
fn there_is_none_where_it_could_do_harm() {
    let Some(recorder) = Recorder::new() else {
        return;
    };
    let busy = workloads::path("plain");
    let stderr = |term: &str, script: &str| {
        let script = script.replace("BUSY", busy.to_str().unwrap());
        let output = recorder.run(&format!("TERM={term} script -qec '{script}' /dev/null"));
        let stderr = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success() && stderr.contains("wrote out.folded"), "{stderr}");
        stderr
    };
    for (term, script) in [
        ("xterm", "stty rows 24 cols 80; $RECORD -- BUSY 700 2>log; cat log"),
        ("dumb", "stty rows 24 cols 80; $RECORD -- BUSY 700"),
        ("xterm", "stty rows 0 cols 0; $RECORD -- BUSY 700"),
    ] {
        let stderr = stderr(term, script);
        assert!(!stderr.contains('\x1b') && lines_in(&stderr) == 0, "{script}: {stderr:?}");
    }
    // With no command, the status line works even if the terminal reports no size.
    let stderr = stderr("xterm", "stty rows 0 cols 0; BUSY 60000 & $RECORD -p $! -d 1.5; kill $!");
    assert!(
        stderr.contains("\r\x1b[Kehbpf 0:0") && stderr.contains("lost\r\x1b[Kehbpf: "),
        "{stderr:?}"
    );
}

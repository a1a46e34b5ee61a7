//! The user who ran `sudo`, and how to do file operations with only that user's permissions.

use std::{env, fs, io, panic, thread};

use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// The user who ran `sudo ehbpf`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    /// All of the user's groups, including `gid`.
    pub groups: Vec<u32>,
}

impl Caller {
    /// Returns the user who ran sudo, or `None` unless we are root and that user is not.
    pub fn from_sudo() -> Option<Self> {
        let id = |name| {
            let id = env::var(name).ok()?.parse::<u32>().ok()?;
            // The kernel takes an id of -1 to mean "leave it unchanged".
            (id != u32::MAX).then_some(id)
        };
        let uid = id("SUDO_UID").filter(|&uid| uid != 0 && geteuid().is_root())?;
        let gid = id("SUDO_GID").unwrap_or(uid);
        let user = env::var("SUDO_USER").unwrap_or_default();
        let mut groups = vec![gid];
        groups.extend(directory_groups(&user).unwrap_or_else(|| {
            let table = fs::read("/etc/group").unwrap_or_default();
            listed_groups(&String::from_utf8_lossy(&table), &user)
        }));
        groups.sort_unstable();
        groups.dedup();
        Some(Self { uid, gid, groups })
    }

    /// Runs `work` on a thread that has the caller's uid and groups. The kernel then checks the
    /// caller's permissions, and the caller owns any file that is created.
    pub fn impersonate<T: Send>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let groups: Vec<Gid> = self.groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
        let as_caller = || {
            set_thread_groups(&groups)?;
            set_thread_res_gid(None, Gid::from_raw(self.gid), None)?;
            set_thread_res_uid(None, Uid::from_raw(self.uid), None)?;
            work()
        };
        thread::scope(|scope| {
            let worker = thread::Builder::new().spawn_scoped(scope, as_caller)?;
            worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }
}

/// Returns the user's groups according to `id`, which also knows those from LDAP and the like.
/// `getgrouplist` would not work in a static build.
fn directory_groups(user: &str) -> Option<Vec<u32>> {
    let mut id = std::process::Command::new("/usr/bin/id");
    let output = id.args(["-G", "--", user]).output().ok()?;
    let listed = str::from_utf8(&output.stdout).ok()?.split_whitespace();
    let groups = listed.map(|gid| gid.parse().ok()).collect();
    if output.status.success() { groups } else { None }
}

fn listed_groups(table: &str, user: &str) -> Vec<u32> {
    let membership = |line: &str| {
        let mut fields = line.split(':').skip(2);
        let (gid, members) = (fields.next()?.parse().ok()?, fields.next()?);
        (!user.is_empty() && members.split(',').any(|member| member == user)).then_some(gid)
    };
    table.lines().filter_map(membership).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn groups_are_those_that_list_the_user() {
        let table = "root:x:0:\nadm:x:4:ann,bo\nbad line\nvideo:x:44:joanna\ndev:x:1001:ann\n";
        assert_eq!(super::listed_groups(table, "ann"), [4, 1001]);
        assert_eq!(super::listed_groups(table, ""), [0; 0]);
    }
}

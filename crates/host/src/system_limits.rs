//! Finds out how much of the host's memory this process may really use.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Limit, LimitSource, process};
use crate::size::{GIB, MIB};

/// Address space for the stacks of threads that start after the limit is read.
const STACKS: u64 = 24 * MIB;
const STACK_PER_CORE: u64 = 2 * MIB;
/// The limit where the system says nothing at all.
const FALLBACK: u64 = 4 * GIB;

/// The limits on a process. Those that it shares with others change as it runs.
pub struct HostLimits {
    root: PathBuf,
    fixed: Vec<Limit>,
    /// A user who names a budget has decided what to do about other processes.
    heed_free_memory: bool,
    /// The ranks on this host, which divide the limits that they share.
    ranks: u64,
}

impl HostLimits {
    pub fn of_this_process(requested: Option<Limit>) -> Self {
        let slurm = slurm(|name| std::env::var(name).ok());
        Self {
            root: PathBuf::from("/"),
            fixed: requested.into_iter().chain(slurm).chain(resource_limits()).collect(),
            heed_free_memory: requested.is_none(),
            ranks: 1,
        }
    }

    pub fn divided_among(self, ranks: usize) -> Self {
        Self { ranks: ranks as u64, ..self }
    }

    pub fn exactly(bytes: u64) -> Self {
        let fixed = vec![Limit::on_host(bytes, LimitSource::Flag)];
        Self { root: PathBuf::from("/nonexistent"), fixed, heed_free_memory: false, ranks: 1 }
    }

    /// Reads the limits from a mock of `/` at `root`.
    pub fn under(root: &Path) -> Self {
        Self { root: root.into(), fixed: Vec::new(), heed_free_memory: true, ranks: 1 }
    }

    /// Whether thread stacks count against a limit before they are used.
    pub fn limits_address_space(&self) -> bool {
        let sources = [LimitSource::AddressSpace, LimitSource::DataSegment];
        self.fixed.iter().any(|limit| sources.contains(&limit.source))
    }

    /// The limits now. `own` is what this process already holds, which it may keep using.
    pub fn all(&self, own: u64) -> impl Iterator<Item = Limit> + use<> {
        let free = self.heed_free_memory.then(|| free_memory(&self.root, own)).flatten();
        let ranks = self.ranks;
        let divided = move |limit: Limit| {
            let bytes = match limit.source {
                LimitSource::Slurm => limit.bytes / ranks,
                // What the other ranks hold has been taken off already.
                LimitSource::Cgroup | LimitSource::FreeMemory => {
                    limit.bytes.min(own) + limit.bytes.saturating_sub(own) / ranks
                }
                _ => limit.bytes,
            };
            Limit { bytes, ..limit }
        };
        self.fixed.clone().into_iter().chain(cgroup(&self.root, own)).chain(free).map(divided)
    }

    pub fn tightest(&self, own: u64) -> Limit {
        let assumed = Limit::on_host(FALLBACK, LimitSource::Assumed);
        self.all(own).min_by_key(|limit| limit.bytes).unwrap_or(assumed)
    }
}

/// Page tables and dirty file pages count against a job too.
fn with_kernel_share(bytes: u64, source: LimitSource) -> Limit {
    Limit::on_host(bytes - bytes / 32, source)
}

fn free_memory(root: &Path, own: u64) -> Option<Limit> {
    let meminfo = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let available = process::kilobyte_field(&meminfo, "MemAvailable")?;
    Some(with_kernel_share(available + own, LimitSource::FreeMemory))
}

fn slurm(variable: impl Fn(&str) -> Option<String>) -> Option<Limit> {
    // Zero means all of the node's memory.
    let number = |name| variable(name)?.trim().parse::<u64>().ok().filter(|&value| value > 0);
    let megabytes = number("SLURM_MEM_PER_NODE").or_else(|| {
        let cpus = number("SLURM_CPUS_ON_NODE").or_else(|| number("SLURM_CPUS_PER_TASK"));
        number("SLURM_MEM_PER_CPU")?.checked_mul(cpus.unwrap_or(1))
    })?;
    Some(with_kernel_share(megabytes.checked_mul(MIB)?, LimitSource::Slurm))
}

fn resource_limits() -> Vec<Limit> {
    let table = fs::read_to_string("/proc/self/limits").unwrap_or_default();
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as u64;
    let kinds = [
        ("Max address space", "VmSize", LimitSource::AddressSpace),
        ("Max data size", "VmData", LimitSource::DataSegment),
    ];
    let limit = |(row, field, source)| {
        let values = table.lines().find_map(|line| line.strip_prefix(row))?;
        let soft: u64 = values.split_whitespace().next()?.parse().ok()?;
        let not_resident = process::status(field)?.saturating_sub(process::status("VmRSS")?);
        let bytes = soft.saturating_sub(not_resident + STACKS + cores * STACK_PER_CORE);
        Some(with_kernel_share(bytes, source))
    };
    kinds.into_iter().filter_map(limit).collect()
}

/// The tightest limit on this process's cgroup or any ancestor, less what others there hold.
fn cgroup(root: &Path, own: u64) -> Option<Limit> {
    let rooms = over_cgroups(root, |mount, folder| mount.room_in(folder, own));
    Some(with_kernel_share(rooms.into_iter().min()?, LimitSource::Cgroup))
}

/// How many processes the kernel has killed for memory in this process's own cgroup.
pub fn cgroup_kills(root: &Path) -> Option<u64> {
    let kills = |mount: &CgroupMount, folder: &Path| {
        let events = fs::read_to_string(folder.join(if mount.unified {
            "memory.events"
        } else {
            "memory.oom_control"
        }))
        .ok()?;
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    over_cgroups(root, kills).into_iter().next()
}

/// What `read` finds in this process's cgroup, and then in each ancestor.
fn over_cgroups(root: &Path, read: impl Fn(&CgroupMount, &Path) -> Option<u64>) -> Vec<u64> {
    let [memberships, mounts] = ["cgroup", "mountinfo"]
        .map(|file| fs::read_to_string(root.join("proc/self").join(file)).unwrap_or_default());
    let mut found = Vec::new();
    for mount in mounts.lines().filter_map(CgroupMount::parse) {
        let top = root.join(mount.point.trim_start_matches('/'));
        let Some(group) = mount.group_in(&memberships) else { continue };
        // Inside a container the mount may start partway down the hierarchy.
        let own_folder =
            top.join(Path::new(group).strip_prefix(mount.root).unwrap_or(Path::new("")));
        found.extend(
            own_folder
                .ancestors()
                .take_while(|folder| folder.starts_with(&top))
                .filter_map(|folder| read(&mount, folder)),
        );
    }
    found
}

struct CgroupMount<'a> {
    root: &'a str,
    point: &'a str,
    unified: bool,
}

impl<'a> CgroupMount<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (place, kind) = line.split_once(" - ")?;
        let unified = kind.starts_with("cgroup2 ");
        let for_memory =
            kind.starts_with("cgroup ") && kind.split([' ', ',']).any(|word| word == "memory");
        let mut fields = place.split(' ').skip(3);
        (unified || for_memory).then_some(Self {
            root: fields.next()?,
            point: fields.next()?,
            unified,
        })
    }

    fn group_in<'m>(&self, memberships: &'m str) -> Option<&'m str> {
        let wanted = if self.unified { "" } else { "memory" };
        memberships.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == wanted).then_some(group)
        })
    }

    fn room_in(&self, folder: &Path, own: u64) -> Option<u64> {
        let (files, unreclaimable): (&[&str], _) = match self.unified {
            true => (&["memory.max", "memory.high"], ["anon ", "shmem "]),
            false => (&["memory.limit_in_bytes"], ["total_rss ", "total_shmem "]),
        };
        let read = |name: &str| fs::read_to_string(folder.join(name)).ok();
        let limit = files.iter().filter_map(|name| read(name)?.trim().parse::<u64>().ok()).min()?;
        let statistics = read("memory.stat").unwrap_or_default();
        let statistic =
            |name| statistics.lines().find_map(|line| line.strip_prefix(name)?.parse::<u64>().ok());
        let used: u64 = unreclaimable.into_iter().filter_map(statistic).sum();
        // Version 1 writes "no limit" as a huge number.
        (limit < 1 << 60).then(|| limit.saturating_sub(used.saturating_sub(own)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tightest(files: &[(&str, &str)], requested: Option<u64>, own: u64) -> Limit {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemAvailable:   33554432 kB\n")].iter().chain(files)
        {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let fixed =
            requested.map(|bytes| Limit::on_host(bytes, LimitSource::Flag)).into_iter().collect();
        HostLimits {
            root: root.path().into(),
            fixed,
            heed_free_memory: requested.is_none(),
            ranks: 1,
        }
        .tightest(own)
    }

    const UNIFIED: [(&str, &str); 5] = [
        ("proc/self/cgroup", "0::/job/step/task\n"),
        ("proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"),
        ("sys/fs/cgroup/job/step/task/memory.max", "max\n"),
        ("sys/fs/cgroup/job/step/memory.max", "8589934592\n"),
        ("sys/fs/cgroup/job/memory.max", "2147483648\n"),
    ];

    #[test]
    fn kills_are_counted_in_the_nearest_cgroup_that_counts_them() {
        let root = tempfile::tempdir().unwrap();
        let counts = [
            ("sys/fs/cgroup/job/step/memory.events", "oom 9\noom_kill 2\n"),
            ("sys/fs/cgroup/memory.events", "oom_kill 70\n"),
        ];
        assert_eq!(cgroup_kills(root.path()), None);
        for (name, text) in UNIFIED.into_iter().chain(counts) {
            fs::create_dir_all(root.path().join(name).parent().unwrap())
                .and_then(|()| fs::write(root.path().join(name), text))
                .unwrap();
        }
        assert_eq!(cgroup_kills(root.path()), Some(2));
    }

    #[test]
    fn an_ancestor_cgroup_limits_the_process_whatever_was_asked_for() {
        let expected = Limit::on_host(1984 * MIB, LimitSource::Cgroup);
        assert_eq!(tightest(&UNIFIED, None, 0), expected);
        assert_eq!(tightest(&UNIFIED, Some(3 * GIB), 0), expected);
        assert_eq!(tightest(&UNIFIED, Some(GIB), 0), Limit::on_host(GIB, LimitSource::Flag));
    }

    #[test]
    fn neighbours_and_shared_memory_in_the_cgroup_count_but_page_cache_does_not() {
        let statistics =
            ("sys/fs/cgroup/job/memory.stat", "anon 1073741824\nfile 900000000\nshmem 536870912\n");
        let files = [&UNIFIED[..], &[statistics]].concat();
        assert_eq!(tightest(&files, None, 512 * MIB).bytes, 992 * MIB);
    }

    #[test]
    fn reads_a_version_1_hierarchy_mounted_inside_a_container() {
        let files = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc/inner\n"),
            (
                "proc/self/mountinfo",
                "31 24 0:27 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n",
            ),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/memory/inner/memory.limit_in_bytes", "1073741824\n"),
        ];
        assert_eq!(tightest(&files, None, 0), Limit::on_host(992 * MIB, LimitSource::Cgroup));
    }

    #[test]
    fn free_memory_is_the_limit_of_last_resort() {
        assert_eq!(tightest(&[], None, 0), Limit::on_host(31 * GIB, LimitSource::FreeMemory));
    }

    #[test]
    fn ranks_divide_the_hosts_memory_and_not_their_own_budgets() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("proc")).unwrap();
        fs::write(root.path().join("proc/meminfo"), "MemAvailable: 31457280 kB\n").unwrap();
        let fixed = [LimitSource::Flag, LimitSource::Slurm].map(|own| Limit::on_host(8 * GIB, own));
        let limits = HostLimits { fixed: fixed.into(), ..HostLimits::under(root.path()) };
        let bytes = Vec::from_iter(limits.divided_among(4).all(2 * GIB).map(|limit| limit.bytes));
        assert_eq!(bytes, [8 * GIB, 2 * GIB, 2 * GIB + 29 * GIB / 4]);
    }

    #[test]
    fn reads_both_kinds_of_slurm_request() {
        let bytes = |variables: &[(&str, &str)]| {
            let lookup =
                |name: &str| Some(variables.iter().find(|pair| pair.0 == name)?.1.to_owned());
            slurm(lookup).map(|limit| limit.bytes)
        };
        assert_eq!(bytes(&[("SLURM_MEM_PER_NODE", "1024")]), Some(992 * MIB));
        assert_eq!(
            bytes(&[("SLURM_MEM_PER_CPU", "256"), ("SLURM_CPUS_ON_NODE", "4")]),
            Some(992 * MIB)
        );
        assert_eq!(bytes(&[("SLURM_MEM_PER_NODE", "0")]), None);
    }
}

//! From the name that a person or a client gives a GPU to the GPU.

#![forbid(unsafe_code)]

use super::{Gpu, Gpus};

/// A name that does not pick out one GPU.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NameError {
    /// No visible GPU has the name.
    #[error("no GPU is named \"{name}\": {visible}")]
    Unknown {
        /// As given.
        name: String,
        /// What could have been named, in words.
        visible: String,
    },
    /// Several UUIDs start with the name.
    #[error("\"{name}\" could be {}; give more of the UUID", .candidates.join(" or "))]
    Ambiguous {
        /// As given.
        name: String,
        /// Their UUIDs.
        candidates: Vec<String>,
    },
}

impl Gpus {
    /// The GPU with this UUID, unique start of a UUID, or CUDA ordinal in this process.
    pub fn find(&self, name: &str) -> Result<&Gpu, NameError> {
        let name = name.trim();
        let found = match name.parse::<usize>() {
            Ok(ordinal) => self.list.iter().find(|gpu| gpu.ordinal == Some(ordinal)),
            Err(_) => by_uuid(&self.list, name)?,
        };
        found.ok_or_else(|| self.unknown(name))
    }

    /// The GPU that another process, whose `CUDA_VISIBLE_DEVICES` is `theirs`, means by `name`.
    /// Its ordinals are not ours: a launcher often shows each rank one GPU, as number 0.
    pub fn find_as_seen_with(&self, name: &str, theirs: Option<&str>) -> Result<&Gpu, NameError> {
        let ours = self.visible_devices.as_deref();
        let ordinal = match name.trim().parse::<usize>() {
            Ok(ordinal) if theirs != ours => ordinal,
            _ => return self.find(name),
        };
        let entry = match theirs {
            Some(list) => entries(list).nth(ordinal),
            None => Some(name.trim()),
        };
        let found = match (entry, ours) {
            (None, _) => None,
            // Our own list is all that tells where the host's GPU of that index is among ours.
            (Some(index), Some(list)) if index.parse::<usize>().is_ok() => entries(list)
                .position(|entry| entry == index)
                .and_then(|ours| self.list.iter().find(|gpu| gpu.ordinal == Some(ours))),
            (Some(entry), _) => return self.find(entry),
        };
        found.ok_or_else(|| self.unknown(name))
    }

    fn unknown(&self, name: &str) -> NameError {
        let describe = |gpu: &Gpu| match gpu.ordinal {
            Some(ordinal) => format!("{} ({ordinal})", gpu.uuid),
            None => gpu.uuid.to_string(),
        };
        let gpus: Vec<String> = self.list.iter().map(describe).collect();
        let mut visible = match gpus.as_slice() {
            [] => "the engine sees none".to_owned(),
            _ => format!("the engine sees {}", gpus.join(", ")),
        };
        if let Some(list) = &self.visible_devices {
            visible += &format!(" with CUDA_VISIBLE_DEVICES=\"{list}\"");
        }
        if let Some(failure) = &self.cuda_failure {
            visible += &format!(", and {failure}");
        }
        NameError::Unknown {
            name: name.to_owned(),
            visible,
        }
    }
}

pub(super) fn entries(visible_devices: &str) -> impl Iterator<Item = &str> {
    visible_devices.split(',').map(str::trim)
}

/// A GPU in MIG mode is listed only as its instances, so its UUID stands for the first of them.
pub(super) fn by_uuid<'a>(gpus: &'a [Gpu], name: &str) -> Result<Option<&'a Gpu>, NameError> {
    let mut matches: Vec<(String, &Gpu)> = Vec::new();
    for gpu in gpus {
        let mut uuids = [&gpu.uuid].into_iter().chain(&gpu.parent);
        if let Some(uuid) = uuids.find(|uuid| uuid.answers_to(name))
            && matches.iter().all(|(seen, _)| *seen != uuid.0)
        {
            matches.push((uuid.to_string(), gpu));
        }
    }
    if matches.len() > 1 {
        return Err(NameError::Ambiguous {
            name: name.to_owned(),
            candidates: matches.into_iter().map(|(uuid, _)| uuid).collect(),
        });
    }
    Ok(matches.pop().map(|(_, gpu)| gpu))
}

/// Applies `CUDA_VISIBLE_DEVICES` to NVML's list. Only CUDA knows which GPU an index means, so one
/// ends the list, as an invalid entry does in CUDA.
pub(super) fn visible_by_uuid(all: Vec<Gpu>, visible_devices: Option<&str>) -> Vec<Gpu> {
    let Some(list) = visible_devices else {
        return all;
    };
    entries(list)
        .take_while(|entry| entry.parse::<usize>().is_err())
        .map_while(|entry| by_uuid(&all, entry).ok().flatten().cloned())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::super::Uuid;
    use super::*;

    fn uuid(start: u16) -> Uuid {
        Uuid::from_bytes((u128::from(start) << 112).to_be_bytes())
    }

    fn gpus(starts: &[u16], visible_devices: Option<&str>) -> Gpus {
        let gpu = |(ordinal, &start)| Gpu {
            uuid: uuid(start),
            parent: None,
            ordinal: Some(ordinal),
            model: None,
            pci_address: None,
            socket_cpus: Ok(vec![0]),
        };
        Gpus {
            list: starts.iter().enumerate().map(gpu).collect(),
            cuda_failure: None,
            visible_devices: visible_devices.map(str::to_owned),
        }
    }

    #[test]
    fn a_gpu_is_found_by_uuid_prefix_or_ordinal() {
        let gpus = gpus(&[0xab12, 0xab34, 0x1000], None);
        for (name, ordinal) in [
            ("GPU-ab340000-0000-0000-0000-000000000000", Some(1)),
            ("GPU-ab1", Some(0)),
            ("gpu-AB3", Some(1)),
            ("ab3", Some(1)),
            ("GPU-1", Some(2)),
            ("1", Some(1)),
            ("3", None),
            ("-1", None),
            ("GPU-", None),
            ("", None),
            ("GPé-", None),
        ] {
            assert_eq!(
                gpus.find(name).ok().and_then(|gpu| gpu.ordinal),
                ordinal,
                "{name}"
            );
        }
    }

    #[test]
    fn errors_list_what_could_have_been_meant() {
        let gpus = gpus(&[0xab12, 0xab34], Some("3,1"));
        let (first, second) = (uuid(0xab12), uuid(0xab34));
        assert_eq!(
            gpus.find("GPU-ab").unwrap_err().to_string(),
            format!("\"GPU-ab\" could be {first} or {second}; give more of the UUID")
        );
        assert_eq!(
            gpus.find("3").unwrap_err().to_string(),
            format!(
                "no GPU is named \"3\": the engine sees {first} (0), {second} (1) \
                 with CUDA_VISIBLE_DEVICES=\"3,1\""
            )
        );
    }

    #[test]
    fn an_instance_answers_to_its_own_uuid_and_its_parents() {
        let mut gpus = gpus(&[0xa000, 0xb000], None);
        for gpu in &mut gpus.list {
            gpu.uuid = gpu.uuid.to_mig();
            gpu.parent = Some(uuid(0xc000));
        }
        assert_eq!(gpus.find("MIG-b").unwrap().ordinal, Some(1));
        assert_eq!(gpus.find("GPU-c").unwrap().ordinal, Some(0));
    }

    #[test]
    fn a_clients_ordinal_is_read_through_its_own_visible_devices() {
        let everything = gpus(&[0xa000, 0xb000, 0xc000], None);
        let two = gpus(&[0xc000, 0xa000], Some("2,0"));
        let by_uuid = gpus(&[0xc000], Some("GPU-c"));
        for (gpus, name, theirs, start) in [
            (&everything, "1", None, Some(0xb000)),
            (&everything, "0", Some("2"), Some(0xc000)),
            (&everything, "1", Some("2, GPU-b"), Some(0xb000)),
            (&everything, "GPU-a", Some("2"), Some(0xa000)),
            (&everything, "1", Some("2"), None),
            (&everything, "0", Some(""), None),
            (&two, "0", Some("2,0"), Some(0xc000)),
            (&two, "0", None, Some(0xa000)),
            (&two, "0", Some("2"), Some(0xc000)),
            (&two, "1", None, None),
            (&by_uuid, "0", None, None),
        ] {
            let found = gpus.find_as_seen_with(name, theirs).ok();
            assert_eq!(
                found.map(|gpu| gpu.uuid.clone()),
                start.map(uuid),
                "{name} {theirs:?}"
            );
        }
    }

    #[test]
    fn without_cuda_only_uuids_make_gpus_visible() {
        for (list, starts) in [
            (None, vec![0xa000, 0x1000]),
            (Some("GPU-1,GPU-a"), vec![0x1000, 0xa000]),
            (Some("GPU-a,1"), vec![0xa000]),
            (Some(""), vec![]),
        ] {
            let visible = visible_by_uuid(gpus(&[0xa000, 0x1000], None).list, list);
            let uuids = visible.into_iter().map(|gpu| gpu.uuid);
            assert!(uuids.eq(starts.into_iter().map(uuid)), "{list:?}");
        }
    }
}

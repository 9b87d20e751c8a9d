//! The `ioctl` commands for doorbell pages. libibverbs falls back to `write` for all the others.

use std::os::fd::{AsRawFd, RawFd};

use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::locked;
use crate::abi::{self, IoctlAttribute, IoctlHeader};
use crate::dma::Span;
use crate::host::Nic;

pub fn ioctl(fd: RawFd, nic: &Nic, request: u32, argument: u64) -> Result<(), Errno> {
    if request != abi::VERBS_IOCTL {
        return Err(Errno::NOTTY);
    }
    let header: IoctlHeader = Span::of_argument(argument, size_of::<IoctlHeader>())?.read(0);
    let command = Span::of_argument(argument, header.length.into())?;
    let size = size_of::<IoctlAttribute>();
    let mut attributes = (0..usize::from(header.attributes))
        .map(|index| command.part(size_of::<IoctlHeader>() + index * size, size));
    match (header.object, header.method) {
        (abi::OBJECT_UAR, abi::UAR_ALLOC) => {
            let page = locked(|model| Ok(model.context(fd)?.add_page()?));
            let page = page.map_err(|refusal| refusal.report(nic))?;
            attributes.try_for_each(|attribute| describe_page(attribute, page))
        }
        (abi::OBJECT_UAR, abi::UAR_DESTROY) => {
            let handle: IoctlAttribute = attributes.next().ok_or(Errno::INVAL)?.read(0);
            let page = handle.data as u32;
            // libmlx5 aborts if this fails, as it would in a forked child.
            let _ = locked(|model| Ok(model.context(fd)?.pages.remove(&page)));
            Ok(())
        }
        _ => Err(Errno::PROTONOSUPPORT),
    }
}

fn describe_page(slot: Span, page: u32) -> Result<(), Errno> {
    let mut attribute: IoctlAttribute = slot.read(0);
    let output = || Span::of_argument(attribute.data, attribute.len.into());
    let size = rustix::param::page_size() as u32;
    match attribute.id {
        abi::UAR_MMAP_OFFSET => output()?.write(0, (u64::from(page) * u64::from(size)).as_bytes()),
        abi::UAR_MMAP_LENGTH => output()?.write(0, size.as_bytes()),
        abi::UAR_PAGE_ID => output()?.write(0, page.as_bytes()),
        abi::UAR_HANDLE => {
            attribute.data = page.into();
            slot.write(0, attribute.as_bytes());
        }
        _ => {}
    }
    Ok(())
}

/// The file to map in place of the device file `fd`.
pub fn page_file(fd: RawFd, nic: &Nic) -> Result<RawFd, Errno> {
    locked(|model| Ok(model.context(fd)?.page_file.as_raw_fd())).map_err(|it| it.report(nic))
}

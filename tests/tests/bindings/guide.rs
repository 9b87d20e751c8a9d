//! The snippets of a page under docs/.

use std::fs;

/// The page's code blocks in `language`, in order.
pub fn snippets(page: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(crate::source("docs").join(page)).unwrap();
    let blocks = text.split("```").skip(1).step_by(2);
    let code = |block: &str| Some(block.strip_prefix(language)?.strip_prefix('\n')?.into());
    let found: Vec<_> = blocks.filter_map(code).collect();
    assert!(!found.is_empty(), "{page} has no {language}");
    found
}

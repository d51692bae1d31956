//! Reads `layouts.hsi`, whose first lines give the grammar.

use anyhow::{Context, Result, bail, ensure};

pub struct Item<'a> {
    /// The firmware's names, the usual one first.
    pub names: Vec<&'a str>,
    pub doc: &'a str,
    pub kind: Kind<'a>,
    pub members: Vec<Member<'a>>,
}

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Enum,
    Bits { storage: &'a str },
    Struct { size: u8 },
}

/// An enum's code, a bit field, or a struct's field.
pub struct Member<'a> {
    /// The code, the lowest bit, or the byte offset.
    pub first: u8,
    /// The highest bit of a bit field.
    pub last: u8,
    pub name: &'a str,
    pub type_name: Option<&'a str>,
    pub doc: &'a str,
}

pub fn items(description: &str) -> Result<Vec<Item<'_>>> {
    let mut items = Vec::new();
    for (index, line) in description.lines().enumerate() {
        add_line(&mut items, line.trim()).with_context(|| format!("line {}", index + 1))?;
    }
    Ok(items)
}

fn add_line<'a>(items: &mut Vec<Item<'a>>, line: &'a str) -> Result<()> {
    if line.is_empty() || line.starts_with('#') {
        return Ok(());
    }
    let (code, doc) = line.split_once(": ").unwrap_or((line, ""));
    let words: Vec<&str> = code.split_whitespace().collect();
    let (name, kind) = match words[..] {
        ["enum", name] => (name, Kind::Enum),
        ["bits", name, storage] => (name, Kind::Bits { storage }),
        ["struct", name, size] => (name, Kind::Struct { size: size.parse()? }),
        _ => return add_member(items.last_mut().context("expected a type")?, &words, doc),
    };
    items.push(Item { names: vec![name], doc, kind, members: Vec::new() });
    Ok(())
}

fn add_member<'a>(item: &mut Item<'a>, words: &[&'a str], doc: &'a str) -> Result<()> {
    let (position, name, type_name) = match *words {
        ["=", ref names @ ..] => {
            item.names.extend(names);
            return Ok(());
        }
        [position, name] => (position, name, None),
        [position, name, type_name] => (position, name, Some(type_name)),
        _ => bail!("expected a position, a name and perhaps a type"),
    };
    let (first, last) = position.split_once('-').unwrap_or((position, position));
    let member = Member { first: first.parse()?, last: last.parse()?, name, type_name, doc };
    let after_previous = item.members.last().is_none_or(|previous| previous.last < member.first);
    ensure!(after_previous && member.first <= member.last, "{name} overlaps or is out of order");
    item.members.push(member);
    Ok(())
}

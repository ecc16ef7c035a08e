//! The framing of a saved sequence or state: a signature, a version, and sections with checksums.

use std::io::{self, Read, Write};

use tilewise_dtypes::internal::error;
use tilewise_dtypes::{Error, ErrorKind, Result, ensure};

use super::checksum::xxh64;

/// A kind of saved data.
#[derive(Clone, Copy, Debug)]
pub struct FileKind {
    /// What messages call it.
    pub name: &'static str,
    /// It should end in CR LF, which detects a transfer that converted line endings, as PNG's does.
    pub signature: [u8; 8],
    /// Versions count from 1.
    pub latest_version: u64,
}

/// Each checksum is seeded with the one before, so that sections cannot change places.
#[derive(Debug)]
pub struct Sections<T> {
    kind: FileKind,
    stream: T,
    checksum: u64,
}

impl<'a> Sections<&'a mut dyn Write> {
    /// Writes the signature and the version.
    pub fn create(stream: &'a mut dyn Write, kind: FileKind, version: u64) -> Result<Self> {
        check_byte_order()?;
        stream
            .write_all([kind.signature, version.to_le_bytes()].as_flattened())
            .map_err(kind.write_error())?;
        Ok(Self { kind, stream, checksum: version })
    }

    /// Writes one section.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.checksum = xxh64(bytes, self.checksum);
        self.stream.write_all(bytes).map_err(self.kind.write_error())?;
        self.stream.write_all(&self.checksum.to_le_bytes()).map_err(self.kind.write_error())
    }

    /// Writes a section of 64-bit numbers.
    pub fn write_numbers<const N: usize>(&mut self, numbers: [usize; N]) -> Result<()> {
        self.write(numbers.map(|number| (number as u64).to_le_bytes()).as_flattened())
    }

    /// Flushes the stream.
    pub fn finish(self) -> Result<()> {
        self.stream.flush().map_err(self.kind.write_error())
    }
}

impl<'a> Sections<&'a mut dyn Read> {
    /// Also returns the format's version.
    pub fn open(stream: &'a mut dyn Read, kind: FileKind) -> Result<(Self, u64)> {
        check_byte_order()?;
        let FileKind { name, signature, latest_version } = kind;
        let mut sections = Self { kind, stream, checksum: 0 };
        ensure!(sections.word()? == signature, Format, "the data is not a saved {name}");
        let version = u64::from_le_bytes(sections.word()?);
        ensure!(
            (1..=latest_version).contains(&version),
            Format,
            "the saved {name} has format version {version}, but this release knows only 1 to {latest_version}"
        );
        Ok((Self { checksum: version, ..sections }, version))
    }

    /// Reads one section, of a known size.
    pub fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.stream.read_exact(bytes).map_err(self.kind.read_error())?;
        self.checksum = xxh64(bytes, self.checksum);
        ensure!(
            self.word()? == self.checksum.to_le_bytes(),
            Format,
            "the saved {} is damaged: a checksum does not match",
            self.kind.name
        );
        Ok(())
    }

    /// A number beyond `usize` is read as `usize::MAX`. That changes nothing: no such size fits in
    /// memory, and no such window is ever reached.
    pub fn read_numbers<const N: usize>(&mut self) -> Result<[usize; N]> {
        let mut words = [[0; 8]; N];
        self.read(words.as_flattened_mut())?;
        Ok(words.map(|word| u64::from_le_bytes(word).try_into().unwrap_or(usize::MAX)))
    }

    fn word(&mut self) -> Result<[u8; 8]> {
        let mut word = [0; 8];
        self.stream.read_exact(&mut word).map_err(self.kind.read_error())?;
        Ok(word)
    }
}

/// Elements are written as they lie in memory.
fn check_byte_order() -> Result<()> {
    ensure!(cfg!(target_endian = "little"), Format, "saved data needs a little-endian CPU");
    Ok(())
}

impl FileKind {
    fn write_error(self) -> impl Fn(io::Error) -> Error {
        move |cause| error(ErrorKind::Io, format_args!("cannot write the {}: {cause}", self.name))
    }

    fn read_error(self) -> impl Fn(io::Error) -> Error {
        let name = self.name;
        move |cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => {
                error(ErrorKind::Format, format_args!("the saved {name} is cut short"))
            }
            _ => error(ErrorKind::Io, format_args!("cannot read the saved {name}: {cause}")),
        }
    }
}

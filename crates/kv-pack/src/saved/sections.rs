//! The framing of a saved sequence: a signature, a version, and sections with checksums.

use std::io::{self, Read, Write};

use tilewise_dtypes::internal::error;
use tilewise_dtypes::{Error, ErrorKind, Result, ensure};

use super::checksum::xxh64;

/// The CR LF detects a transfer that converted line endings, as PNG's signature does.
const SIGNATURE: [u8; 8] = *b"TILEKV\r\n";
const LATEST_VERSION: u64 = 2;

/// Each checksum is seeded with the one before, so that sections cannot change places.
pub(super) struct Sections<T> {
    stream: T,
    checksum: u64,
}

impl<'a> Sections<&'a mut dyn Write> {
    pub(super) fn create(stream: &'a mut dyn Write, version: u64) -> Result<Self> {
        check_byte_order()?;
        stream.write_all([SIGNATURE, version.to_le_bytes()].as_flattened()).map_err(write_error)?;
        Ok(Self { stream, checksum: version })
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.checksum = xxh64(bytes, self.checksum);
        self.stream.write_all(bytes).map_err(write_error)?;
        self.stream.write_all(&self.checksum.to_le_bytes()).map_err(write_error)
    }

    pub(super) fn write_numbers<const N: usize>(&mut self, numbers: [usize; N]) -> Result<()> {
        self.write(numbers.map(|number| (number as u64).to_le_bytes()).as_flattened())
    }

    pub(super) fn finish(self) -> Result<()> {
        self.stream.flush().map_err(write_error)
    }
}

impl<'a> Sections<&'a mut dyn Read> {
    /// Also returns the format's version.
    pub(super) fn open(stream: &'a mut dyn Read) -> Result<(Self, u64)> {
        check_byte_order()?;
        let mut sections = Self { stream, checksum: 0 };
        ensure!(sections.word()? == SIGNATURE, Format, "the data is not a saved sequence");
        let version = u64::from_le_bytes(sections.word()?);
        ensure!(
            (1..=LATEST_VERSION).contains(&version),
            Format,
            "the saved sequence has format version {version}, but this release knows only 1 to {LATEST_VERSION}"
        );
        Ok((Self { checksum: version, ..sections }, version))
    }

    pub(super) fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.stream.read_exact(bytes).map_err(read_error)?;
        self.checksum = xxh64(bytes, self.checksum);
        ensure!(
            self.word()? == self.checksum.to_le_bytes(),
            Format,
            "the saved sequence is damaged: a checksum does not match"
        );
        Ok(())
    }

    /// A number beyond `usize` is read as `usize::MAX`. That changes nothing: no such size fits in
    /// memory, and no such window is ever reached.
    pub(super) fn read_numbers<const N: usize>(&mut self) -> Result<[usize; N]> {
        let mut words = [[0; 8]; N];
        self.read(words.as_flattened_mut())?;
        Ok(words.map(|word| u64::from_le_bytes(word).try_into().unwrap_or(usize::MAX)))
    }

    fn word(&mut self) -> Result<[u8; 8]> {
        let mut word = [0; 8];
        self.stream.read_exact(&mut word).map_err(read_error)?;
        Ok(word)
    }
}

/// Elements are written as they lie in memory.
fn check_byte_order() -> Result<()> {
    ensure!(cfg!(target_endian = "little"), Format, "saved sequences need a little-endian CPU");
    Ok(())
}

fn write_error(cause: io::Error) -> Error {
    error(ErrorKind::Io, format_args!("cannot write the sequence: {cause}"))
}

fn read_error(cause: io::Error) -> Error {
    if cause.kind() == io::ErrorKind::UnexpectedEof {
        error(ErrorKind::Format, format_args!("the saved sequence is cut short"))
    } else {
        error(ErrorKind::Io, format_args!("cannot read the saved sequence: {cause}"))
    }
}

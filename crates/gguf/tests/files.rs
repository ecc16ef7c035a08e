//! Whole, split and damaged files.

use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::json;
use tilewise_gguf::*;
use tilewise_testkit::{GgufWriter, assert_successes, config, tally};

fn sample() -> Vec<u8> {
    let mut file = GgufWriter::new(json!({
        "general.alignment": 64, "name": "é", "words": ["a", "bc"], "nested": [[1, 2], [3]],
        "ratio": 0.5, "flag": true,
    }));
    file.tensor("floats", &[2, 8], 0, &[0; 64]);
    file.tensor("blocks", &[32, 32], 2, &[7; 32 * 18]);
    file.finish()
}

fn read(bytes: &[u8]) -> Result<Header> {
    Header::read(bytes, bytes.len() as u64)
}

#[test]
fn a_whole_file_reads_and_every_cut_is_named() -> Result<()> {
    let bytes = sample();
    let header = read(&bytes)?;
    let nested = header.get("nested").and_then(Value::as_array).unwrap();
    assert_eq!(nested[1], Value::Array(vec![Value::Integer(3)]));
    assert_eq!(header.get("name").and_then(Value::as_str), Some("é"));
    assert_eq!(header.get("ratio").and_then(Value::as_f64), Some(0.5));
    assert_eq!(header.get("flag").and_then(Value::as_bool), Some(true));
    assert_eq!(header.get("general.alignment").and_then(Value::as_integer), Some(64_u8));
    assert_eq!(header.tensors()[0].shape(), [2, 8]);
    assert_eq!(header.tensors()[1].offset() as usize, bytes.len() - 32 * 18);
    for len in 0..bytes.len() {
        let error = read(&bytes[..len]).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Format && error.to_string().contains("truncated"),
            "{len}: {error}"
        );
    }
    Ok(())
}

#[test]
fn counts_past_a_limit_are_refused_before_memory_is_taken() {
    let file = |tensors: u64, keys: u64, rest: &[&[u8]]| {
        let bytes =
            [b"GGUF\x03\0\0\0", &tensors.to_le_bytes()[..], &keys.to_le_bytes(), &rest.concat()]
                .concat();
        // The size that the caller claims must not be trusted either.
        Header::read(&bytes[..], u64::MAX).unwrap_err().to_string()
    };
    let (key, array, many) = (
        &[1, 0, 0, 0, 0, 0, 0, 0, b'k'][..],
        &9_u32.to_le_bytes()[..],
        &(1_u64 << 40).to_le_bytes()[..],
    );
    let deeper = [array, &1_u64.to_le_bytes()].concat().repeat(5);
    for (message, limit) in [
        (file(1 << 17, 0, &[]), "the limit is 65536"),
        (file(0, 1 << 17, &[]), "the limit is 65536"),
        (file(0, 1, &[many]), "the limit is 1024"),
        (file(0, 1, &[key, &8_u32.to_le_bytes(), many]), "the limit is 134217728"),
        (file(0, 1, &[key, array, &[0; 4], many]), "the limit is 4194304"),
        (file(0, 1, &[key, array, &deeper]), "nested more than 4 deep"),
    ] {
        assert!(message.contains(limit), "{message}");
    }
}

#[test]
fn any_shard_opens_the_model_and_tensors_come_from_their_own() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = |number: u8| folder.path().join(format!("m-0000{number}-of-00002.gguf"));
    let write = |number: u8, tensors: u32, name: &str, kind: u32| {
        let mut file = GgufWriter::new(
            json!({"split.no": number - 1, "split.count": 2, "split.tensors.count": tensors}),
        );
        file.tensor(name, &[2, 32], kind, &[number; 256]);
        std::fs::write(path(number), file.finish()).unwrap();
    };
    write(1, 2, "first", 0);
    write(2, 2, "second", 8);
    let mut model = Gguf::open(path(2))?;
    assert_eq!(Vec::from_iter(model.tensors().map(TensorInfo::name)), ["first", "second"]);
    assert_eq!(
        model.read("first")?.weights().floats().map(|view| view.float_type()),
        Some(FloatType::F32)
    );
    let second = model.read("second")?;
    assert_eq!(second.weights().blocks(), Some((BlockFormat::Q8_0, &[2; 68][..])));
    assert_eq!(second.weights().shape(), [2, 32]);
    assert_eq!(model.read("third").unwrap_err().kind(), ErrorKind::Index);

    write(2, 2, "second", 16);
    let message = Gguf::open(path(1))?.read("second").unwrap_err().to_string();
    assert!(message.contains("holds IQ2_XXS"), "{message}");
    let refusal = || Gguf::open(path(1)).unwrap_err().to_string();
    write(2, 2, "first", 0);
    assert!(refusal().contains("two tensors named first"));
    write(1, 3, "other", 0);
    assert!(refusal().contains("split.tensors.count is 3"));
    std::fs::remove_file(path(2)).unwrap();
    assert!(refusal().contains("m-00002-of-00002.gguf"));
    Ok(())
}

proptest! {
    #![proptest_config(config(5000))]

    fn damaged(changes in vec((0..330_usize, prop_oneof![any::<u8>(), Just(0), Just(255)]), 1..4)) {
        let mut bytes = sample();
        changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        let header = read(&bytes);
        tally(header.is_ok());
        let tensors = header.iter().flat_map(Header::tensors);
        let mut extents = Vec::from_iter(tensors.map(|tensor| (tensor.offset(), tensor.size_bytes().unwrap_or(0))));
        extents.sort_unstable();
        let mut end = 0;
        for (start, size) in extents {
            prop_assert!(start >= end);
            end = start + size as u64;
            prop_assert!(end <= bytes.len() as u64);
        }
    }
}

#[test]
fn a_damaged_file_gives_an_error_or_tensors_that_lie_apart_within_it() {
    assert_successes(1, damaged);
}

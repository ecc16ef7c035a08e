//! The IPU's host-side layouts and shift cache.

use proptest::prelude::*;
use tilewise_kv_pack::ipu::{
    Layout, SequenceAxis, Shard, ShiftCache, ShiftShape, channel_to_logical, logical_to_channel,
};
use tilewise_kv_pack::{View, f16};
use tilewise_testkit::{Rng, Tensor, assert_successes, config, tally, wild_size};

fn layouts(shape: [usize; 2], padded: [usize; 2]) -> [tilewise_kv_pack::Result<Layout>; 3] {
    [Layout::queries(shape, padded[1]), Layout::keys(shape, padded), Layout::values(shape, padded)]
}

#[test]
fn the_layouts_are_as_published() {
    let mut text = format!(
        "logical {:?}\nchannel {:?}\n",
        Vec::from_iter((0..16).map(channel_to_logical)),
        Vec::from_iter((0..16).map(logical_to_channel))
    );
    for (name, layout) in ["queries", "keys", "values"].iter().zip(layouts([18, 20], [32, 32])) {
        text += &format!("{name}\n");
        for row in [0, 1, 2, 8, 17] {
            text += &format!(
                "  row {row:2}: {:4?}\n",
                [0, 1, 2, 8, 17].map(|column| layout.as_ref().unwrap().index(row, column).unwrap())
            );
        }
    }
    insta::assert_snapshot!(text);
}

#[test]
fn slots_take_turns_and_step_zero_clears_them() {
    for (axis, want) in
        [(SequenceAxis::Rows, [5, 6, 1, 2, 0, 0]), (SequenceAxis::Last, [5, 1, 0, 6, 2, 0])]
    {
        let mut cache =
            ShiftCache::<u8>::new(ShiftShape::new(1, 3, 2).slots(2).axis(axis)).unwrap();
        for (step, token) in [(0, [9, 9]), (1, [9, 9]), (0, [1, 2]), (1, [3, 4])] {
            cache.step(step, &token).unwrap();
        }
        assert_eq!(cache.step(2, &[5, 6]).unwrap(), want);
        assert!(cache.step(3, &[1]).is_err());
    }
    assert!(ShiftCache::<f16>::new(ShiftShape::new(1, 3, 2).slots(0)).is_err());
}

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn filling_from_shards_equals_packing(rows in 0..40_usize, dim in 1..40_usize, offset in 0..40_usize, height in 1..20_usize, seed: u64) {
        let rng = &mut Rng::with_seed(seed);
        let wide = Tensor::<f16>::random(rng, &[rows, offset + dim]);
        let head = wide.view().narrowed(1, offset..offset + dim)?;
        for layout in layouts([rows, dim], [48, 48]) {
            let layout = layout?;
            let mut packed = vec![f16::NAN; layout.packed_len()];
            let mut filled = vec![f16::NAN; layout.packed_len()];
            layout.pack(head, &mut packed)?;
            for first in (0..rows).step_by(height) {
                let part = wide.view().narrowed(0, first..rows.min(first + height))?;
                let panels = Layout::panels(part.shape()[0], offset + dim)?;
                let mut shard = vec![f16::NAN; panels.packed_len()];
                panels.pack(part, &mut shard)?;
                layout.fill(Shard::new(&shard, part.shape()[0]).column_offset(offset), first, &mut filled)?;
            }
            layout.zero_padding(&mut filled)?;
            prop_assert_eq!(&filled, &packed);

            let mut back = Tensor::<f16>::poisoned(rng, &[rows, dim]);
            layout.unpack(&packed, back.view_mut())?;
            prop_assert!(tilewise_testkit::indices(&[rows, dim]).all(|i| back.view().get(&i) == head.get(&i)));
        }
    }

    fn wild_case(sizes in [wild_size(), wild_size(), wild_size(), wild_size(), wild_size(), wild_size()], fit: bool) {
        let [rows, dim, mut height, mut end, offset, mut first] = sizes;
        if fit {
            (height, end, first) = (4, end % 3, first % 2);
        }
        for layout in layouts([rows, dim], [16, 16]).into_iter().flatten() {
            let mut block = [7_u8; 256];
            let shard = Shard::new(&[1_u8; 64], height).rows(0..end).column_offset(offset);
            prop_assert!(tally(layout.fill(shard, first, &mut block).is_ok()) || block == [7; 256]);
            prop_assert!(layout.pack(View::from(&[1_u8][..]), &mut block).is_err());
        }
        prop_assert!(ShiftCache::<u8>::new(ShiftShape::new(rows, usize::MAX / 2, dim).slots(height)).is_err());
    }
}

#[test]
fn wild_sizes_give_errors() {
    assert_successes(1, wild_case);
}

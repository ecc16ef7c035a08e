//! What views accept and refuse.

use proptest::collection::vec;
use proptest::prelude::*;
use tilewise_dtypes::{View, ViewMut};
use tilewise_testkit::{assert_successes, config, indices, tally, wild_size};

#[test]
fn errors_name_both_sizes() {
    let data = [0.0_f32; 6];
    let view = View::new(&data, &[2, 3]).unwrap();
    let errors = [
        View::new(&data, &[2, 4]).unwrap_err(),
        View::new(&data, &[1; 9]).unwrap_err(),
        View::strided(&data, &[2, 3], &[4, 1]).unwrap_err(),
        ViewMut::strided(&mut [0.0_f32; 6], &[2, 3], &[2, 1]).unwrap_err(),
        view.permuted(&[1, 1]).unwrap_err(),
        view.narrowed(1, 2..4).unwrap_err(),
        view.broadcast(&[4, 3]).unwrap_err(),
    ];
    insta::assert_snapshot!(errors.map(|error| error.to_string()).join("\n"));
}

proptest! {
    #![proptest_config(config(3000))]

    fn wild_case(
        axes in vec((wild_size(), wild_size()), 0..4), axis in 0..5_usize, index in wild_size(),
    ) {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let mut data: Vec<usize> = (0..60).collect();
        let Ok(view) = View::strided(&data, &shape, &strides) else { return Ok(()) };
        let selected = view.selected(axis, index);
        tally(selected.is_ok());
        if let Ok(part) = selected {
            let mut corner = vec![0; shape.len()];
            corner[axis] = index;
            prop_assert_eq!(part.get(&vec![0; shape.len() - 1]), view.get(&corner));
        }
        if shape.iter().all(|&extent| extent < 100) {
            let mut seen: Vec<_> = indices(&shape).map(|index| *view.get(&index).unwrap()).collect();
            seen.sort_unstable();
            let disjoint = seen.windows(2).all(|pair| pair[0] != pair[1]);
            let accepted = tally(ViewMut::strided(&mut data, &shape, &strides).is_ok());
            prop_assert!(disjoint || !accepted);
        }
    }
}

#[test]
fn an_accepted_view_is_in_bounds_and_an_output_is_disjoint() {
    assert_successes(2, wild_case);
}

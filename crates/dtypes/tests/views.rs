//! What views accept and refuse.

use proptest::collection::vec;
use proptest::prelude::*;
use tilewise_dtypes::{DynView, DynViewMut, ErrorKind, FloatType, View, ViewMut, f16};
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

/// Every shape of up to three axes that has `count` elements.
fn shapes_of(count: usize) -> Vec<Vec<usize>> {
    let divisors = |n: usize| (1..=n).filter(move |&d| n.is_multiple_of(d));
    let triples =
        divisors(count).flat_map(|a| divisors(count / a).map(move |b| vec![a, b, count / a / b]));
    triples.chain(divisors(count).map(|a| vec![a, count / a])).chain([vec![count]]).collect()
}

#[test]
fn a_reshape_keeps_the_order_of_elements_and_fails_only_if_no_strides_could() {
    let data = Vec::from_iter(0..120_usize);
    let whole = View::new(&data, &[2, 3, 4, 5]).unwrap();
    let elements = |view: View<'_, usize>| {
        Vec::from_iter(indices(view.shape()).map(|at| *view.get(&at).unwrap()))
    };
    for view in [
        Ok(whole),
        whole.permuted(&[2, 3, 0, 1]),
        whole.narrowed(3, 0..2),
        whole.narrowed(1, 0..1),
        whole.selected(3, 0),
        whole.narrowed(2, 0..1).and_then(|view| view.broadcast(&[2, 3, 6, 5])),
    ] {
        let (view, mut successes) = (view.unwrap(), 0);
        let want = elements(view);
        for shape in shapes_of(want.len()) {
            // The only strides that could work are the offsets of each axis's second element.
            let stride = |axis: usize| {
                want.get(shape[axis + 1..].iter().product::<usize>()).copied().unwrap_or(0)
            };
            let forced =
                View::strided(&data, &shape, &Vec::from_iter((0..shape.len()).map(stride)));
            match view.reshaped(&shape) {
                Ok(reshaped) => {
                    assert_eq!(elements(reshaped), want);
                    successes += 1;
                }
                Err(error) => assert!(
                    error.kind() == ErrorKind::Strides
                        && !forced.is_ok_and(|it| elements(it) == want)
                ),
            }
        }
        assert!(successes > 0, "{view:?}");
    }
    assert_eq!(whole.reshaped(&[7, 17]).unwrap_err().kind(), ErrorKind::Shape);
    assert_eq!(whole.narrowed(0, 0..0).unwrap().reshaped(&[9, 0]).unwrap().shape(), [9, 0]);
}

#[test]
fn a_dynamic_view_counts_in_elements_of_its_own_type() {
    let values = Vec::from_iter((0..12_u8).map(f16::from));
    let part = View::new(&values, &[3, 4]).unwrap().erased().narrowed(0, 1..3).unwrap();
    let (bytes, ..) = tilewise_dtypes::internal::untyped(part);
    assert_eq!(
        (part.float_type(), &bytes[..2]),
        (FloatType::F16, &f16::from(4_u8).to_ne_bytes()[..])
    );
    assert!(part.get(&[0, 0]).is_none());

    let kind = |bytes: &[u8], len: usize| {
        DynView::from_bytes(FloatType::F16, bytes, &[len], &[1]).map(drop).map_err(|e| e.kind())
    };
    assert_eq!(
        [kind(bytes, 8), kind(bytes, 9), kind(&bytes[1..], 2)],
        [Ok(()), Err(ErrorKind::Strides), Err(ErrorKind::Strides)]
    );
    let mut words = [0.0_f32; 2];
    let bytes = tilewise_dtypes::internal::bytes_mut(&mut words);
    assert!(DynViewMut::from_bytes(FloatType::F32, bytes, &[2], &[0]).is_err());
}

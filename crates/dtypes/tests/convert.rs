//! Conversion against `half`'s scalar code.

use tilewise_dtypes::{ErrorKind, bf16, convert, f16};
use tilewise_testkit::{Guarded, random};

macro_rules! exhaustive {
    ($($name:ident: $narrow:ty, $other:ty;)*) => {$(
        #[test]
        fn $name() {
            let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
            let all: Vec<_> = (0..=u16::MAX).map(<$narrow>::from_bits).collect();
            let mut wide = vec![0.0_f32; all.len()];
            let mut other = vec![<$other>::ZERO; all.len()];
            convert(&all, &mut wide).unwrap();
            convert(&all, &mut other).unwrap();
            for (i, x) in all.iter().enumerate() {
                assert!(same(wide[i], x.to_f32_const()), "{i:#x}");
                assert!(same(other[i].to_f32(), <$other>::from_f32_const(x.to_f32()).to_f32()), "{i:#x}");
            }

            // Every value, every tie between neighbours, and the floats on both sides of those.
            let ties = wide.windows(2).map(|pair| ((f64::from(pair[0]) + f64::from(pair[1])) / 2.0) as f32);
            let centres = ties.chain(wide.iter().copied()).chain([65520.0, f32::MAX, f32::from_bits(0x7F7F_8000)]);
            let near = |x: f32| [-1, 0, 1].map(|step| f32::from_bits(x.to_bits().wrapping_add_signed(step)));
            let inputs: Vec<_> = centres.flat_map(near).collect();
            let mut narrow = vec![<$narrow>::ZERO; inputs.len()];
            convert(&inputs, &mut narrow).unwrap();
            for (x, got) in inputs.iter().zip(narrow) {
                assert!(same(got.to_f32(), <$narrow>::from_f32_const(*x).to_f32()), "{x:e}");
            }
        }
    )*};
}

exhaustive! {
    every_f16_and_every_tie: f16, bf16;
    every_bf16_and_every_tie: bf16, f16;
}

#[test]
fn tails_stay_in_bounds() {
    for len in 0..70 {
        let input = Guarded::new(&random::<f16>(len as u64, len));
        let mut wide = Guarded::filled(f32::NAN, len);
        let mut back = Guarded::filled(f16::NAN, len);
        convert(&input, &mut wide).unwrap();
        convert(&wide, &mut back).unwrap();
        assert_eq!(*back, *input);
    }
    assert_eq!(convert(&[1.0_f32], &mut [f16::ZERO; 2]).unwrap_err().kind(), ErrorKind::Shape);
}

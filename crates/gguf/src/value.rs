//! The values of metadata.

/// The value of a metadata key. Numbers are widened, since writers differ in the widths that they use.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// An integer of any width, signed or not.
    Integer(i128),
    /// An `f32` or an `f64`.
    Float(f64),
    /// A truth value.
    Bool(bool),
    /// UTF-8 text.
    String(String),
    /// Values of one type.
    Array(Vec<Value>),
}

impl Value {
    /// The value, if it is an integer that fits `T`.
    pub fn as_integer<T: TryFrom<i128>>(&self) -> Option<T> {
        if let Self::Integer(integer) = *self { integer.try_into().ok() } else { None }
    }

    /// The value, if it is a float or an integer.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::Float(float) => Some(float),
            Self::Integer(integer) => Some(integer as f64),
            _ => None,
        }
    }

    /// The value, if it is a truth value.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(flag) = *self { Some(flag) } else { None }
    }

    /// The value, if it is text.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    /// The elements, if it is an array.
    pub fn as_array(&self) -> Option<&[Self]> {
        if let Self::Array(elements) = self { Some(elements) } else { None }
    }
}

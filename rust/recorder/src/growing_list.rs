//! A list by dense numbers, such as those of sites, in which an item that has not been set has its default.

/// The list grows to hold the item.
pub fn slot<T: Clone + Default>(items: &mut Vec<T>, index: usize) -> &mut T {
    if index >= items.len() {
        items.resize(index + 1, T::default());
    }
    &mut items[index]
}

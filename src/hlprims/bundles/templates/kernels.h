/* Arrays are dense, in C order, with the storage shape that each kernel lists. They need no more
 * alignment than their type's, though 64 bytes is fastest. An output may not overlap another
 * array, except where it says so. */

@functions@

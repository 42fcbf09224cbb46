enum { @NAME@_BAD_WEIGHTS = 5 }; /* the file is missing or damaged, or is another model's */

/* An instance of the model. It runs one call at a time, so give each thread its own. */
typedef struct @name@_model @name@_model;

/* An input or an output. */
typedef struct {
    const char *name, *dtype;
    int rank;
    const int64_t *shape;
    size_t bytes;
} @name@_tensor;

@functions@

/* Classifies a photograph with ResNet-18. It reads binary PPM, which any image tool can write. */
#include <math.h>
#include <resnet18.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIDE = 224, CLASSES = 1000, MAX_SIDE = 20000 };
static const float MEAN[3] = {0.485f, 0.456f, 0.406f}, DEVIATION[3] = {0.229f, 0.224f, 0.225f};

static float image[3][SIDE][SIDE], logits[CLASSES];

/* Return the next number of a PPM's head, past any comments, or 0. */
static int read_number(FILE *file) {
    int number;
    while (fscanf(file, "%6d", &number) != 1)
        if (fgetc(file) != '#' || fscanf(file, "%*[^\n]") == EOF) return 0;
    return number;
}

static unsigned char *read_ppm(FILE *file, int *width, int *height) {
    if (fgetc(file) != 'P' || fgetc(file) != '6') return NULL;
    *width = read_number(file), *height = read_number(file);
    if (*width < 1 || *height < 1 || *width > MAX_SIDE || *height > MAX_SIDE) return NULL;
    if (read_number(file) != 255 || fgetc(file) == EOF) return NULL;
    size_t bytes = (size_t)3 * *width * *height;
    unsigned char *pixels = malloc(bytes);
    return pixels && fread(pixels, bytes, 1, file) ? pixels : (free(pixels), NULL);
}

/* Average the central square down to the network's size, and normalise it. */
static void shrink(const unsigned char *pixels, int width, int height) {
    int side = width < height ? width : height, reach = (side + SIDE - 1) / SIDE;
    for (int c = 0; c < 3; c++)
        for (int y = 0; y < SIDE; y++)
            for (int x = 0; x < SIDE; x++) {
                size_t top = (height - side) / 2 + y * side / SIDE;
                size_t left = (width - side) / 2 + x * side / SIDE;
                float sum = 0;
                for (int i = 0; i < reach * reach; i++)
                    sum += pixels[((top + i / reach) * width + left + i % reach) * 3 + c];
                image[c][y][x] = (sum / (255 * reach * reach) - MEAN[c]) / DEVIATION[c];
            }
}

int main(int argc, char **argv) {
    int width, height;
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    unsigned char *pixels = file ? read_ppm(file, &width, &height) : NULL;
    if (!pixels) return fprintf(stderr, "usage: classify PHOTO.ppm (binary, 8 bits)\n"), 2;
    shrink(pixels, width, height);
    free(pixels);
    fclose(file);

    resnet18_model *model;
    if (resnet18_create(WEIGHTS, &model) || resnet18_run(model, &image[0][0][0], logits))
        return fprintf(stderr, "%s\n", resnet18_error()), 1;
    resnet18_destroy(model);

    int best = 0;
    for (int i = 0; i < CLASSES; i++) best = logits[i] > logits[best] ? i : best;
    float odds = 0;
    for (int i = 0; i < CLASSES; i++) odds += expf(logits[i] - logits[best]);
    printf("ImageNet class %d, with probability %.2f, on %s\n", best, 1 / odds, resnet18_target());
}
